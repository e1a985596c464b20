"""Memory and time on generated graphs that are large or lopsided."""

import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import bigkge
from benchmarks.harness import Bench
from bigkge.hardware import usable_cores
from bigkge.kernels import dot_scores, use_threads

COMPLEX = "model.name=complex model.dim=128 train.negatives=100 train.n3=0 train.epochs=2 eval.every=0 workers=0"
COMPLEX += " train.prior=false"


def growth(bench: Bench) -> None:
    """Ten times the triples, ten times the entities, a hub and many relations, all in 1 GB; and `plan` for each."""
    base = {"entities": 150_000, "triples": 600_000}
    settings = f"{COMPLEX} memory=1GB"
    times = {}
    for name, sizes in {
        "the base graph": base,
        "10× the triples": base | {"triples": 6_000_000},
        "10× the entities and triples": {"entities": 1_500_000, "triples": 6_000_000},
        "a hub of 1M": base | {"triples": 1_600_000, "hub": 1_000_000},
        "10,000 relations": base | {"relations": 10_000},
    }.items():
        graph = bench.generated(**sizes)
        planned = bench.command("plan", f"data={graph}", *settings.split()).result
        trained = bench.train(graph, settings, keep=True)
        evaluated = bench.command("evaluate", trained.folder, "--sample", 2000)
        shutil.rmtree(trained.folder)
        epoch = trained.history[-1]["seconds"]
        times[name] = np.array([trained.seconds, evaluated.seconds])
        details = {"epoch": epoch, "rate": trained.rate(), "train": trained.seconds, "evaluate": evaluated.seconds}
        peaks = {
            "train_peak": trained.peak,
            "evaluate_peak": evaluated.peak,
            "layout": (planned["shards"], planned["resident"]),
        }
        bench.record(
            f"{name}: peak at memory=1GB, GB", max(trained.peak, evaluated.peak) / 1e9, ceiling=1, **details, **peaks
        )
        if name.startswith("10×"):
            bench.record(
                f"{name}: time of train or evaluate, times the base",
                max(times[name] / times["the base graph"]),
                ceiling=10,
            )
        if "hub" not in name:  # counts don't show a hub
            memory, seconds = planned["memory_bytes"] / trained.peak, planned["epoch_seconds"] / epoch
            bench.record(f"{name}: planned memory over measured", memory, floor=0.85, ceiling=1.15)
            bench.record(f"{name}: planned time over measured", seconds, floor=0.7, ceiling=1.3)


def pool_memory(bench: Bench) -> None:
    """ParamE with 2,000 relations: the worker's memory doesn't follow them, and an actor holds only its share."""
    settings = "model.name=parame model.dim=128 train.negatives=64 train.epochs=1 eval.every=0 workers=1 pool=2"
    settings += " train.prior=false"
    few, many = (
        bench.train(bench.generated(entities=10_000, triples=60_000, relations=relations), settings).actor_peaks
        for relations in (20, 2000)
    )
    added = 2 * (2000 - 20) * 4 * 128**2 * 4  # a gate is 4d² floats, for each relation and its reciprocal
    for actor, ceiling in (("worker 0", 0.05), ("pool actor 0", 0.6), ("pool actor 1", 0.6)):
        details = {"few": few[actor], "many": many[actor], "added": added}
        bench.record(
            f"{actor}: growth as a share of the added networks",
            (many[actor] - few[actor]) / added,
            ceiling=ceiling,
            **details,
        )


def predict(bench: Bench) -> None:
    """10,000 queries against 1M entities, from file to file, against only computing their scores."""
    trained = bench.train(
        bench.generated(entities=1_000_000, triples=2_000_000), f"{COMPLEX} train.epochs=1", keep=True
    )
    heads = np.random.default_rng(0).integers(1_000_000, size=10_000)
    queries = bench.work / "queries.parquet"
    table = {"head": [f"e{n}" for n in heads], "relation": [f"r{n % 20}" for n in heads], "tail": ["?"] * len(heads)}
    pq.write_table(pa.table(table), queries)
    use_threads(usable_cores())
    started = time.perf_counter()
    bigkge.load(trained.folder).predict_table(queries, bench.work / "answers.parquet")
    predicting = time.perf_counter() - started
    vectors, entities = torch.randn(len(heads), 128), torch.randn(1_000_000, 128)
    started = time.perf_counter()
    for tile in entities.split(1024):
        for block in vectors.split(1024):
            dot_scores(block[None], tile[None])
    scoring = time.perf_counter() - started
    bench.record(
        "bulk prediction, times scoring alone", predicting / scoring, ceiling=2, predicting=predicting, scoring=scoring
    )


BENCHMARKS = (growth, pool_memory, predict)
