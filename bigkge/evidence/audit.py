"""Finds the training triples that look most like mistakes.

The embedding has learned every training triple, right or wrong, so it has no say. A network learns to tell triples from
corruptions by the rest of the graph alone. A corruption has another of the relation's answers, drawn by their counts.
"""

import numpy as np
import torch
from torch import Tensor

from bigkge.evidence.adjacency import direction_of
from bigkge.evidence.candidates import Proposer
from bigkge.evidence.fitting import Progress
from bigkge.evidence.network import HELD_OUT_ONE_IN, Judge, fit, graph_inputs
from bigkge.kernels.walks import COUNT, DEGREE
from bigkge.models.registry import seeded
from bigkge.storage.edges import HEAD, RELATION, TAIL
from bigkge.storage.samples import sample_of_train, training_triples

FITTED_TRIPLES = 30_000
BATCH, STEPS = 512, 1500


def audit(proposer: Proposer, top: int, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
    """The `top` triples with the lowest log odds of being true, the lowest first, and those odds."""
    buckets = proposer.scorer.buckets
    progress("Learning what mistakes look like", 0, 1)
    judge, total, done = _fit_judge(proposer), int(buckets.relation_counts[0].sum()), 0
    kept, scores = [np.empty((0, 3), np.int64)], [np.empty(0, np.float32)]

    def lowest() -> tuple[np.ndarray, np.ndarray]:
        triples, own = np.concatenate(kept), np.concatenate(scores)
        order = np.lexsort((*triples.T, own))[:top]
        return triples[order], own[order]

    for triples in training_triples(buckets):
        progress("Judging the training triples", done, total)
        kept.append(triples)
        scores.append(judge(*_evidence(proposer, triples, triples)).numpy())
        done += len(triples)
        if sum(map(len, kept)) > 2 * top:
            kept, scores = ([part] for part in lowest())
    return lowest()


def _evidence(proposer: Proposer, triples: np.ndarray, originals: np.ndarray) -> tuple[Tensor, Tensor]:
    """The inputs and the directions of some triples, each as if it stood in the graph in place of its original.

    A triple is walked from the end with fewer edges, where the caps on hubs lose the least.
    """
    ends, rows = triples[:, [HEAD, TAIL]], np.arange(len(triples))
    is_kept = ends == originals[:, [HEAD, TAIL]]
    from_tail = np.diff(proposer.walker.opened(proposer.scorer).graph.degrees(ends) - is_kept)[:, 0] < 0
    anchor, answer = from_tail.astype(np.int64), 1 - from_tail
    hidden = np.where(is_kept[rows, anchor] & ~is_kept[rows, answer], originals[rows, 2 * answer], -1)
    directions = direction_of(triples[:, RELATION], "tail") + from_tail
    queries = np.stack([ends[rows, anchor], directions, hidden], axis=1)
    features = proposer.walker.gather(proposer.scorers, queries, ends[rows, answer, None])[1][:, 0]
    # Where the answer is the end that was kept, it has lost the original's edge.
    features[np.ix_(is_kept[rows, answer] & ~is_kept[rows, anchor], [COUNT, DEGREE])] -= 1
    return graph_inputs(features), torch.from_numpy(directions)


def _fit_judge(proposer: Proposer) -> Judge:
    buckets, random = proposer.scorer.buckets, np.random.default_rng(0)
    true = sample_of_train(buckets, FITTED_TRIPLES)
    true = true[true[:, RELATION].argsort(kind="stable")]
    rows, column = np.arange(len(true)), random.choice([HEAD, TAIL], len(true))
    donors = random.integers(*(np.searchsorted(true[:, RELATION], true[:, RELATION] + step) for step in (0, 1)))
    false = true.copy()
    false[rows, column] = true[donors, column]
    is_false = ~buckets.contains(false, ["train"])
    # A mistake may have taken a true triple's place, or have been added beside it. -1 is no original.
    originals = np.where(random.random((len(true), 1)) < 0.5, true, -1)[is_false]
    inputs, directions = _evidence(proposer, np.concatenate([true, false[is_false]]), np.concatenate([true, originals]))
    labels, order = (torch.arange(len(inputs)) < len(true)).float(), torch.from_numpy(random.permutation(len(inputs)))
    with seeded(0):
        judge = Judge(2 * buckets.relation_counts.shape[1])

    def loss_of(rows: Tensor) -> Tensor:
        logits = judge(inputs[rows], directions[rows])
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[rows], reduction="none")

    cut = len(order) // HELD_OUT_ONE_IN
    fit(judge, loss_of, order[cut:], order[:cut], min(STEPS, len(order) // 8 + 50), BATCH)
    return judge.requires_grad_(False)
