"""What can befall a run in one process. Lost workers are in tests/cluster."""

import errno
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time

import h5py
import pytest

import bigkge
from bigkge.cli import main
from bigkge.location import Location
from bigkge.storage import workspace
from bigkge.storage.locking import locked
from bigkge.storage.manifest import read_manifest
from tests.cluster.support import SMALL, arguments, assert_identical, epochs_of, has_an_epoch, signalled

SHARDED = SMALL | {"workers": 0, "shards": 4, "resident": 2, "commit_minutes": 0, "eval.every": 1}


@pytest.fixture(scope="module")
def one_epoch(train):
    return train(SHARDED | {"train.epochs": 1})


@pytest.fixture(scope="module")
def two_epochs(train):
    return train(SHARDED | {"train.epochs": 2})


@pytest.fixture
def run(one_epoch):
    """A copy of the run of one epoch, beside it, so that it finds its dataset."""
    copy = shutil.copytree(one_epoch, one_epoch.with_name("copy"))
    yield copy
    shutil.rmtree(copy)


def manifest_of(run):
    return read_manifest(Location.of(run))


def assert_one_message(outcome, status, text):
    assert outcome.status == status
    assert "Traceback" not in outcome.err
    assert text in outcome.err.splitlines()[-1]


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_as_one_left_alone(train, graph, tmp_path):
    settings = SHARDED | {"data": graph, "train.epochs": 8, "shards": 8, "out": tmp_path / "run"}
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["bigkge.pipeline.train", "bigkge.cli.app", "numba"])
    manifest, moments, interrupted = tmp_path / "run/manifest.json", random.Random(0), []

    def reached():
        committed = json.loads(manifest.read_text()) if manifest.exists() else {"latest": {"epoch": -1}}
        return committed["latest"]["epoch"], len(committed.get("underway", {}).get("visits", []))

    for kill in range(6):
        before = reached()
        trainer = processes.Process(target=main, args=(["train", *arguments(settings)],))
        trainer.start()
        # The first is killed while it sets the run up, and the others once they have got further.
        while trainer.is_alive() and (reached() == before if kill else not (tmp_path / "run/working").exists()):
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.1 if kill else 0.01))
        trainer.kill()
        trainer.join()
        assert trainer.exitcode in (0, -signal.SIGKILL)
        interrupted.append(reached())
    assert any(visits for _, visits in interrupted), "no kill fell within an epoch"
    alone = train({key: value for key, value in settings.items() if key != "out"})
    assert_identical(train(settings), alone)
    assert {path.name for path in (tmp_path / "run").iterdir()} == {path.name for path in alone.iterdir()}


@pytest.mark.slow
def test_a_fault_at_any_write_of_a_commit_leaves_a_whole_run_that_resumes(train, monkeypatch):
    settings = SHARDED | {"shards": 2, "commit_minutes": 5}
    start, alone = (train(settings | {"train.epochs": epochs}) for epochs in (1, 2))
    for fault in itertools.count():
        run, writes = shutil.copytree(start, start.with_name(f"fault-{fault}")), itertools.count()

        def faulty(write, writes=writes, fault=fault):
            def call(*arguments):
                if next(writes) == fault:
                    raise OSError(errno.EIO, "injected")
                return write(*arguments)

            return call

        with monkeypatch.context() as patch:
            for home, name in ((os, "fsync"), (os, "replace"), (workspace, "write_arrays")):
                patch.setattr(home, name, faulty(getattr(home, name)))
            try:
                bigkge.train(out=run, train={"epochs": 2})
                break
            except OSError as error:
                assert "injected" in str(error)
        assert epochs_of(run) in (epochs_of(start), epochs_of(alone))
        bigkge.train(out=run, train={"epochs": 2})
        assert_identical(run, alone)
    assert next(writes) == fault > 20


def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(run, two_epochs, command):
    before, limits = manifest_of(run).latest, resource.getrlimit(resource.RLIMIT_FSIZE)
    smallest_shard = min((run / file.name).stat().st_size for file in before.shards)
    resource.setrlimit(resource.RLIMIT_FSIZE, (smallest_shard - 1, limits[1]))
    try:
        outcome = command("train", f"out={run}", "train.epochs=2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_one_message(outcome, 1, "the disk is full")
    assert manifest_of(run).latest == before
    assert command("train", f"out={run}", "train.epochs=2").status == 0
    assert_identical(run, two_epochs)


def flip_a_number(path):
    with h5py.File(path, "r+") as file:
        file["embeddings"][0, 0] += 1


@pytest.mark.parametrize(
    ("damage", "word"),
    [(flip_a_number, "corrupt"), (lambda path: os.truncate(path, 3000), "corrupt"), (os.unlink, "missing")],
    ids=["changed", "cut short", "deleted"],
)
def test_a_damaged_shard_is_named_and_a_restored_one_resumes(run, two_epochs, command, damage, word):
    before = manifest_of(run).latest
    shard = run / before.shards[2].name
    content = shard.read_bytes()
    damage(shard)
    for call in (("evaluate", run), ("train", f"out={run}", "train.epochs=2")):
        assert_one_message(command(*call), 1, f"{shard} is {word}")
    assert len(epochs_of(run)) == 1
    shard.write_bytes(content)
    assert command("train", f"out={run}", "train.epochs=2").status == 0
    assert_identical(run, two_epochs)


def test_a_loss_that_is_not_finite_stops_the_run_at_a_finite_commit(graph, tmp_path, command):
    settings = SHARDED | {"data": graph, "out": tmp_path / "run", "model.name": "distmult", "train.rate": 1e30}
    assert_one_message(command("train", *arguments(settings)), 1, "no longer finite")
    assert abs(bigkge.load(tmp_path / "run").embeddings(["e0", "e1"])).max() < float("inf")
    assert epochs_of(tmp_path / "run") == []


def test_a_second_trainer_is_refused_and_changes_nothing(run, command):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with locked(Location.of(run)):
        assert_one_message(command("train", f"out={run}", "train.epochs=2"), 2, "another trainer is using")
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_stops_the_run_and_says_how_to_resume(train, graph, tmp_path, command, number):
    run = tmp_path / "run"
    with signalled(number, has_an_epoch(run)):
        outcome = command("train", *arguments(SHARDED | {"data": graph, "out": run, "train.epochs": 10_000}))
    assert_one_message(outcome, 128 + number, "run the same command again to resume")
    assert not (run / "working").exists()
    settings = SHARDED | {"train.epochs": len(epochs_of(run)) + 1}
    assert_identical(train(settings, out=run), train(settings))
