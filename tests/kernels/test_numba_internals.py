"""The private parts of numba that the tuned kernels use. A failure here names what a new numba has changed."""

import ast
import ctypes
import pkgutil
import tomllib
from pathlib import Path

import numba
import pytest
from packaging.requirements import Requirement

import bigkge

PACKAGE = Path(bigkge.__file__).parent
ADVICE = "bigkge/kernels/cpu/numba_internals.py needs changing for this numba"
CONTEXT = "numba.core.registry:cpu_target.target_context"
NAMES = [
    *(f"numba.core.cgutils:{name}" for name in ("pack_array", "unpack_tuple", "get_or_insert_function")),
    *(f"{CONTEXT}.{name}" for name in ("get_value_type", "get_data_type", "get_abi_sizeof", "data_model_manager")),
    *(f"{CONTEXT}.{name}" for name in ("cast", "make_array", "populate_array")),
    *(f"numba.core.cpu:CPUTargetOptions.{name}" for name in ("_nrt", "no_cpython_wrapper", "no_cfunc_wrapper")),
    "numba.core.cgutils:Structure._getvalue",
    "numba.core.codegen:get_host_cpu_features",
    "numba.core.datamodel.models:ArrayModel.get_field_position",
    "numba:config.CPU_FEATURES",
]
PUBLIC_MODULES = {"numba", "numba.extending", "llvmlite", "llvmlite.binding"}


@pytest.mark.parametrize("name", NAMES)
def test_numba_still_has_a_private_name(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        pytest.fail(f"numba {numba.__version__} has no {name} ({error}): {ADVICE}")


def test_an_array_is_passed_as_a_structure_with_its_data_shape_and_strides():
    from bigkge.kernels.cpu.numba_internals import array_fields, item_size, llvm_type

    array = numba.types.Array(numba.types.float32, 2, "A")
    data, shape, strides = (str(llvm_type(array).elements[place]) for place in array_fields(array))
    assert data in ("float*", "ptr"), ADVICE
    assert shape == strides == "[2 x i64]", ADVICE
    assert item_size(array) == ctypes.sizeof(ctypes.c_float), ADVICE


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""


def test_only_the_cpu_kernels_import_numba_and_only_one_file_its_private_modules():
    uses = [
        (path, module)
        for path in PACKAGE.rglob("*.py")
        for module in imports_of(path)
        if module.split(".")[0] in ("numba", "llvmlite")
    ]
    assert {path.parent for path, _ in uses if path.name != "jit.py"} == {PACKAGE / "kernels" / "cpu"}
    assert {path.name for path, module in uses if module not in PUBLIC_MODULES} == {"numba_internals.py"}


@pytest.mark.parametrize("name", ["numba", "llvmlite"])
def test_the_compilers_have_upper_bounds(name):
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (requirement,) = (found for found in map(Requirement, project["dependencies"]) if found.name == name)
    assert "<" in {specifier.operator for specifier in requirement.specifier}
