"""PyKEEN's side of `benchmarks.peers`: its own models, training loops and evaluator."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.evaluation.evaluator import create_sparse_positive_filter_, filter_scores_
from pykeen.models import ERModel, model_resolver
from pykeen.training import SLCWATrainingLoop
from pykeen.training.callbacks import TrainingCallback
from pykeen.triples import CoreTriplesFactory
from torch import Tensor

from benchmarks.peer_graph import HEAD, TAIL, Graph

TRAINING_BATCHES = (8, 16, 64, 256)
RANKING_BATCHES = (1, 4, 16)
COMPLEX = ("complex", "rotate")  # their dimension counts complex numbers

logging.getLogger("pykeen").setLevel(logging.ERROR)


class Done(Exception):
    """Ends a training loop in the middle of an epoch."""


class AfterEachStep(TrainingCallback):
    def __init__(self, done: Callable[[int], bool]) -> None:
        super().__init__()
        self._done = done

    def post_batch(self, epoch: int, batch: Any, **kwargs: Any) -> None:
        if self._done(len(batch["positives"])):
            raise Done


def triples_of(graph: Graph) -> CoreTriplesFactory:
    sizes = {"num_entities": len(graph.entities), "num_relations": len(graph.relations)}
    return CoreTriplesFactory.create(graph.splits["train"], **sizes)


def _model(name: str, triples: CoreTriplesFactory, dim: int, **settings: Any) -> ERModel:
    sizes = {"embedding_dim": dim // 2 if name.lower() in COMPLEX else dim}
    if name.lower() == "transr":
        sizes["relation_dim"] = dim
    return model_resolver.make(name, triples_factory=triples, random_seed=0, **sizes, **settings)


def _train(
    model: ERModel, triples: CoreTriplesFactory, negatives: int, batch_size: int, done: Callable[[int], bool]
) -> None:
    """Train until `done`, which gets the size of each batch."""
    loop = SLCWATrainingLoop(
        model=model,
        triples_factory=triples,
        optimizer=torch.optim.Adagrad(model.parameters(), lr=0.1, fused=True),
        automatic_memory_optimization=False,
        negative_sampler_kwargs={"num_negs_per_pos": 2 * negatives},  # it divides them between the sides
    )
    with suppress(Done):
        loop.train(triples, 1 << 30, batch_size, use_tqdm=False, pin_memory=False, callbacks=AfterEachStep(done))


def training_rate(graph: Graph, name: str, dim: int, negatives: int, seconds: float) -> dict[str, Any]:
    triples = triples_of(graph)

    def rate(batch_size: int) -> float:
        ends: list[float] = []
        sizes: list[int] = []

        def done(size: int) -> bool:
            ends.append(time.perf_counter())
            sizes.append(size)
            return ends[-1] - ends[0] >= seconds / len(TRAINING_BATCHES)

        _train(_model(name, triples, dim, loss="nssa"), triples, negatives, batch_size, done)
        return sum(sizes[1:]) / (ends[-1] - ends[0])  # the first step is the warm-up

    # TransR copies a matrix for every negative, so it needs batches that are small enough to fit in memory.
    floats = 2 * negatives * dim * (dim if name.lower() == "transr" else 1)
    batches = [size for size in TRAINING_BATCHES if size * floats <= 1 << 26] or [1, 2]
    rates = {size: rate(size) for size in batches}
    best = max(rates, key=rates.__getitem__)
    return {"triples_per_second": rates[best], "batch_size": best}


@torch.inference_mode()
def ranking_rate(graph: Graph, dim: int, seconds: float) -> dict[str, Any]:
    """The steps of its evaluator's loop, without the set-up and the summary that a call of `evaluate` adds."""
    model, known = _model("PairRE", triples_of(graph), dim).eval(), torch.cat(list(graph.splits.values()))
    evaluator = RankBasedEvaluator(filtered=True)

    def rank(batch: Tensor) -> None:
        rows, same_relation = torch.arange(len(batch)), None
        for target, column in (("head", HEAD), ("tail", TAIL)):
            scores = model.predict(batch, target=target)
            others, same_relation = create_sparse_positive_filter_(batch, known, same_relation, column)
            true = scores[rows, batch[:, column]]
            scores = filter_scores_(scores, others)
            scores[rows, batch[:, column]] = true
            evaluator.process_scores_(batch, target, scores, true.unsqueeze(1))

    def rate(batch_size: int) -> float:
        batches = graph.splits["test"].split(batch_size)
        rank(batches[0])
        started, queries = time.perf_counter(), 0
        for batch in batches:
            rank(batch)
            queries += 2 * len(batch)
            if time.perf_counter() - started >= seconds / len(RANKING_BATCHES):
                break
        return queries / (time.perf_counter() - started)

    rates = {size: rate(size) for size in RANKING_BATCHES}
    best = max(rates, key=rates.__getitem__)
    return {"queries_per_second": rates[best], "batch_size": best}
