"""The tiles' code for one instruction set must compile on a machine that has another."""

import os
import platform
import subprocess
import sys

import pytest

COMPILE = """
import numba
from bigkge.kernels.cpu import tiles

@numba.njit("float32(float32)")
def every_special_case(number):
    x = tiles.zeros(2, 2) + number
    pairs = tiles.as_pair(x, tiles.twice_rsqrt(x))
    return tiles.sum_of(tiles.add_pair_products(pairs, pairs, tiles.scaled_sign(x)))

print(*every_special_case.inspect_asm().values())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instructions are x86's")
@pytest.mark.parametrize(
    ("features", "instructions"),
    [
        ("+avx,+avx2,+fma", ["vpsignd", "vrsqrtps"]),
        ("+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512bf16,+evex512", ["vdpbf16ps", "vfixupimmps", "vrsqrt14ps"]),
    ],
    ids=["avx2", "avx512-bf16"],
)
def test_tiles_compile_to_a_processors_own_instructions(features, instructions):
    target = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    compiled = subprocess.run([sys.executable, "-c", COMPILE], env=target, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
    assert [name for name in instructions if name not in compiled.stdout] == []
