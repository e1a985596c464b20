"""Whole runs on the reference kernels, and where the tuned ones can't be built or cached."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bigkge
from bigkge.kernels.cpu.launch import Kernel
from tests.reference import ONE_OF_EACH, checksums, names_of, settings_of

QUICK = ["workers=0", "threads=1", "device=cpu", "model.dim=12", "train.epochs=1", "train.negatives=16", "--json"]
# Trains twice: on the reference kernels, and then on the tuned ones where numba can't be imported.
WITHOUT_NUMBA = """
import contextlib, sys
from bigkge.cli import main

with contextlib.suppress(SystemExit):
    main(["train", "out=reference", "kernels=reference", *sys.argv[1:]])
assert not {"numba", "llvmlite"} & sys.modules.keys()
sys.modules["numba"] = None
main(["train", "out=fallback", *sys.argv[1:]])
"""


def forbid_tuned_kernels(patch):
    patch.setattr(Kernel, "__call__", lambda *_: pytest.fail("a tuned kernel ran"))


def python(folder, *arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(Path(bigkge.__file__).parents[1])} | environment
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("variant", ONE_OF_EACH)
def test_every_model_trains_and_ranks_alike_on_either_kernels(train, graph, tmp_path, monkeypatch, variant):
    settings = settings_of(variant, tmp_path) | {"train.batch_size": 512, "shards": 2}
    # Fixed, since under an L1 distance some draws meet a difference so near 0 that rounding decides its sign.
    settings |= {"train.chunk_size": 256} | ({} if "model.rules" in settings else {"train.by_relation": 0.5})
    folder = train(settings)
    tuned = bigkge.load(folder)
    tuned_metrics, tuned_answers = tuned.evaluate(), tuned.predict(head="e1", relation="r0")
    tuned_vectors = tuned.embeddings(names_of(graph))

    forbid_tuned_kernels(monkeypatch)
    plain = bigkge.load(train(settings, kernels="reference"))
    losses = [[record["loss"] for record in run.history] for run in (tuned, plain)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert plain.metrics["mrr"] == pytest.approx(tuned.metrics["mrr"], abs=0.005)

    monkeypatch.setenv("BIGKGE_KERNELS", "reference")
    np.testing.assert_allclose(plain.embeddings(names_of(graph)), tuned_vectors, atol=2e-3)
    again = bigkge.load(folder)
    assert again.evaluate()["mean_rank"] == pytest.approx(tuned_metrics["mean_rank"], abs=0.02)
    answers = again.predict(head="e1", relation="r0")
    assert [answer["name"] for answer in answers] == [answer["name"] for answer in tuned_answers]


@pytest.mark.parametrize("model", ["pairre", "complex", "gcrot3de"])
def test_reference_ranks_do_not_depend_on_shard_count(train, monkeypatch, model):
    monkeypatch.setenv("BIGKGE_KERNELS", "reference")
    folder = train({"model.name": model, "eval.every": 0}, shards=1)
    resharded = train({"train.epochs": 0, "eval.every": 0}, init=folder, shards=7)
    assert bigkge.load(resharded).evaluate() == bigkge.load(folder).evaluate()


def test_a_run_may_resume_on_other_kernels(train, monkeypatch):
    folder = train({"train.epochs": 1})
    with monkeypatch.context() as patch:
        forbid_tuned_kernels(patch)
        train({"train.epochs": 2}, out=folder, kernels="reference")
    run = bigkge.load(train({"train.epochs": 3}, out=folder, kernels="tuned"))
    assert (len(run.history), run.config["kernels"]) == (3, "tuned")


def test_an_unknown_choice_is_refused_and_leaves_no_folder(command, graph, tmp_path, monkeypatch):
    arguments = "train", f"data={graph}", f"out={tmp_path / 'run'}", *QUICK
    by_key = command(*arguments, "kernels=torch")
    monkeypatch.setenv("BIGKGE_KERNELS", "torch")
    for outcome, name in ((by_key, "kernels=torch"), (command(*arguments), "BIGKGE_KERNELS=torch")):
        assert outcome.status == 2
        assert f"{name} is not possible" in outcome.err
    assert not (tmp_path / "run").exists()


def test_the_reference_needs_no_numba_and_takes_over_with_one_warning_where_it_is_missing(graph, tmp_path):
    done = python(tmp_path, "-c", WITHOUT_NUMBA, f"data={graph}", *QUICK)
    assert done.stderr.count("can't be used") == 1
    assert checksums(tmp_path / "fallback") == checksums(tmp_path / "reference")


@pytest.mark.slow
def test_workers_and_the_pool_follow_the_choice_and_their_failures_give_one_warning(
    train, tmp_path, monkeypatch, build_warnings
):
    from bigkge.cluster.connection import connected

    (tmp_path / "llvmlite.py").write_text("raise OSError('libllvmlite.so is damaged')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)  # for the workers; this process has its own
    settings = {"model.name": "parame", "model.hidden": 8, "train.epochs": 1, "workers": 1, "pool": 1}
    with connected(cpus=4):
        chosen = train(settings, kernels="reference")
        assert build_warnings() == []
        fallen_back = train(settings, pool=0)  # the same run, with one process less to start
    (warning,) = build_warnings()
    assert "libllvmlite.so is damaged" in warning
    assert checksums(fallen_back) == checksums(chosen)


@pytest.mark.slow
def test_training_uses_the_tuned_kernels_where_no_cache_can_be_written(graph, tmp_path):
    # A file where each folder would go stops even root, whom permissions don't.
    package = shutil.copytree(
        Path(bigkge.__file__).parent, tmp_path / "site" / "bigkge", ignore=shutil.ignore_patterns("__pycache__")
    )
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    (tmp_path / "home").touch()
    unwritable = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home")) | {"NUMBA_CACHE_DIR": ""}
    arguments = "-m", "bigkge.cli", "train", f"data={graph}", "out=run", "model.name=distmult", *QUICK
    done = python(tmp_path, *arguments, PYTHONPATH=str(package.parent), **unwritable)
    assert json.loads(done.stdout)["mrr"] > 0
    assert "can't be used" not in done.stderr
    assert list(tmp_path.rglob("*.nbi")) == []
