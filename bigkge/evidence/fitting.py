"""Fits the combination of an embedding and the graph's evidence to the valid split."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bigkge.evidence.calibration import CalibrationSums
from bigkge.evidence.candidates import CANDIDATES, Proposer, Queries
from bigkge.evidence.network import INPUTS, LOG_SHARE, Combiner, fit, inputs_of
from bigkge.evidence.stored import Calibration
from bigkge.inference.context import COLUMN
from bigkge.inference.filters import Filter
from bigkge.kernels.walks import LINKED
from bigkge.models.base import SIDES
from bigkge.models.registry import seeded
from bigkge.storage.bucketing import BATCH_ROWS
from bigkge.storage.buckets import Buckets
from bigkge.storage.edges import HEAD, RELATION
from bigkge.storage.sharding import scramble

Progress = Callable[[str, int, int], None]  # told a stage, and how much of it is done out of how much

KNOWN = Filter(("train", "valid"))  # never test, which must have no part in a refinement
BYTES_PER_QUERY = CANDIDATES * (2 * INPUTS + 1)
HELD_OUT_ONE_IN = 8
BATCH, PASSES, FEWEST_STEPS, MOST_STEPS = 128, 10, 200, 2500
LINK_SAMPLE = 2000  # triples
CALIBRATION_STEPS, CALIBRATION_PULL = 30, 10.0  # toward changing nothing, in queries


def sample_of_valid(buckets: Buckets, most: int) -> np.ndarray:
    """At most so many of valid's triples, in random order. Common relations give way first."""
    kept = np.empty((0, 3), np.int64)
    for triples in buckets.held_out("valid", BATCH_ROWS):
        kept = np.concatenate([kept, triples])
        kept = kept[np.lexsort((scramble(*kept.T), kept[:, RELATION]))]
        place = np.arange(len(kept)) - np.searchsorted(kept[:, RELATION], kept[:, RELATION])
        kept = kept[place.argsort(kind="stable")[:most]]
    return kept[scramble(1, *kept.T).argsort()]


def valid_has_links(proposer: Proposer, valid: np.ndarray) -> bool:
    """Whether valid's triples join entities that train links, at least half as often as train's own triples do.

    Many splits, `prepare`'s among them, hold out only pairs that train doesn't link. A fit to those would learn that a
    linked pair is false, which is so of the split and not of the world.
    """
    buckets = proposer.scorer.buckets
    shard = int(buckets.sizes().sum(1).argmax())
    rows, relation, tails = next(buckets.touching(shard, HEAD, ["train"]))
    train = np.stack([buckets.sharding.ids_at(shard, rows), relation, tails], axis=1)

    def linked_share(triples: np.ndarray) -> float:
        triples = triples[:: len(triples) // LINK_SAMPLE + 1]
        queries = np.stack(
            [triples[:, HEAD], Queries.of(triples, "tail").directions, np.full(len(triples), -1)], axis=1
        )
        return float(proposer.walker.gather(proposer.scorers, queries, triples[:, 2:])[1][..., LINKED].mean())

    return linked_share(valid) > linked_share(train) / 2


@dataclass(frozen=True)
class Fitted:
    network: Combiner
    learns_links: bool
    calibration: list[Calibration]


def fit_combiner(proposer: Proposer, valid: np.ndarray, progress: Progress) -> Fitted:
    """Fit the network to both sides of some triples, by cross-entropy over their candidates and "none of these"."""
    learns_links, total = valid_has_links(proposer, valid), len(SIDES) * len(valid)
    inputs, linked = (
        torch.empty((total, CANDIDATES, INPUTS), dtype=torch.float16),
        torch.empty((total, CANDIDATES), dtype=torch.bool),
    )
    directions, answers = torch.empty((2, total), dtype=torch.long)
    by_relation, done = valid[:, RELATION].argsort(kind="stable"), 0  # a batch of few relations is the quickest
    for number, side in enumerate(SIDES):
        for start in range(0, len(valid), proposer.batch_size):
            progress("Gathering evidence on valid", done, total)
            places = by_relation[start : start + proposer.batch_size]
            queries, true = Queries.of(valid[places], side), valid[places, COLUMN[side]]
            candidates, rows, done = (
                proposer.propose(queries, KNOWN, true),
                len(SIDES) * places + number,
                done + len(places),
            )
            inputs[rows], directions[rows] = (
                inputs_of(candidates, learns_links).half(),
                torch.from_numpy(queries.directions),
            )
            is_true = np.column_stack([candidates.ids == true[:, None], np.ones(len(true), bool)])
            answers[rows], linked[rows] = (
                torch.from_numpy(is_true.argmax(1)),
                torch.from_numpy((candidates.features[..., LINKED] > 0) & ~is_true[:, :-1]),
            )
    progress("Fitting the combination", 0, 1)
    with seeded(0):
        network = Combiner(2 * len(proposer.scorer.snapshot.graph.relations))

    def loss_of(rows: Tensor) -> Tensor:
        own = inputs[rows]
        if not learns_links:  # valid says nothing about these candidates
            own[..., LOG_SHARE].masked_fill_(linked[rows], -torch.inf)
        return torch.nn.functional.cross_entropy(network(own, directions[rows]), answers[rows], reduction="none")

    cut = len(SIDES) * (len(valid) // HELD_OUT_ONE_IN)
    held_out, fitted = torch.arange(max(cut, len(SIDES))), torch.arange(cut, total)
    fit(
        network,
        loss_of,
        fitted,
        held_out,
        min(max(PASSES * total // BATCH, FEWEST_STEPS), MOST_STEPS),
        min(BATCH, total),
    )
    network.requires_grad_(False)
    logits = torch.cat([network(inputs[rows], directions[rows]) for rows in held_out.split(BATCH)])
    return Fitted(network, learns_links, _calibrate(network, logits, answers[held_out]))


def _calibrate(network: Combiner, logits: Tensor, answers: Tensor) -> list[Calibration]:
    """Fit the network's calibration, which changes no order, to whether the top answers were right."""
    start, top = network.calibration.data.clone(), logits[:, :-1].argmax(1, keepdim=True)
    calibration, right = start.clone().requires_grad_(), (top[:, 0] == answers).float()
    optimiser = torch.optim.LBFGS([calibration], max_iter=CALIBRATION_STEPS, line_search_fn="strong_wolfe")

    def top_probabilities() -> Tensor:
        return network.log_probabilities(logits, calibration).gather(1, top)[:, 0].exp().clamp(1e-6, 1 - 1e-6)

    def loss() -> Tensor:
        optimiser.zero_grad()
        total = torch.nn.functional.binary_cross_entropy(top_probabilities(), right, reduction="sum")
        total = (total + CALIBRATION_PULL * (calibration - start).square().sum()) / len(right)
        total.backward()
        return total

    optimiser.step(loss)
    calibration.data[0].clamp_min_(0.1)
    network.calibration.data.copy_(calibration.data)
    sums = CalibrationSums()
    sums.add(top_probabilities().detach().numpy(), right.numpy())
    return sums.bins()
