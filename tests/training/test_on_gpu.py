"""Whole runs on a GPU, against the same work on the CPU."""

import numpy as np
import pytest

import bigkge
from tests.reference import ONE_OF_EACH, SIDES, VARIANTS, names_of, settings_of, triples_of

pytestmark = pytest.mark.gpu
STREAMED = {"shards": 6, "resident": 4, "train.epochs": 6, "eval.every": 3}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_gpu_trains_streamed_shards_and_scores_as_the_cpu_does(train, graph, tmp_path, variant):
    folder = train(settings_of(variant, tmp_path) | STREAMED, device="cuda")
    gpu, cpu = (bigkge.load(folder, device=device) for device in ("cuda", "cpu"))
    reference = bigkge.load(train(settings_of(variant, tmp_path) | STREAMED))
    assert gpu.history[-1]["loss"] == pytest.approx(reference.history[-1]["loss"], rel=0.15)
    triples = list(zip(*triples_of(graph, "test"), strict=True))
    for side in SIDES:
        np.testing.assert_allclose(gpu.score(*triples, side=side), cpu.score(*triples, side=side), atol=2e-3)
    assert gpu.metrics["mean_rank"] == pytest.approx(cpu.evaluate()["mean_rank"], abs=0.2)
    on_gpu, on_cpu = ([answer["score"] for answer in run.predict("e1", "r1")] for run in (gpu, cpu))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=2e-3)
    for name, run in (("gpu", gpu), ("cpu", cpu)):
        run.export(tmp_path / f"{name}.npy", relations=True)
    np.testing.assert_allclose(np.load(tmp_path / "gpu.npy"), np.load(tmp_path / "cpu.npy"), atol=1e-6)


@pytest.mark.parametrize("variant", ONE_OF_EACH)
def test_frozen_parameters_pass_through_a_gpu_unchanged_and_rank_alike(train, graph, tmp_path, variant):
    earlier = train(settings_of(variant, tmp_path), shards=1)
    later = train(STREAMED | {"train.freeze": True}, init=earlier, device="cuda")
    before, after = (bigkge.load(folder, device="cuda") for folder in (earlier, later))
    np.testing.assert_array_equal(after.embeddings(names_of(graph)), before.embeddings(names_of(graph)))
    assert after.evaluate() == before.evaluate()


def test_a_run_moves_between_devices_and_trains_in_bf16(train):
    settings = {"model.name": "complex", "precision": "bf16", "train.optimiser": "adagrad", "shards": 4, "resident": 2}
    folder = train(settings)
    train(settings | {"train.epochs": 4}, out=folder, device="cuda")
    losses = [record["loss"] for record in bigkge.load(train(settings | {"train.epochs": 6}, out=folder)).history]
    assert losses[5] < losses[3] < losses[1]
