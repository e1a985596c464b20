"""Triple classification: a threshold for each relation, chosen on valid and applied to test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkge.data.dataset import Dataset
from bigkge.errors import UserError
from bigkge.inference.scorer import Scorer
from bigkge.storage.bucketing import HEAD, RELATION, TAIL

DRAWS = 20


@dataclass(frozen=True)
class Labelled:
    relations: np.ndarray
    scores: np.ndarray
    true: np.ndarray  # bool

    @staticmethod
    def of(scorer: Scorer, true: np.ndarray, false: np.ndarray) -> "Labelled":
        triples = np.concatenate([true, false])
        return Labelled(triples[:, RELATION], scorer.score(triples), np.arange(len(triples)) < len(true))


def draw_false(scorer: Scorer, true: np.ndarray, seed: tuple[int, ...]) -> np.ndarray:
    """For each triple, one with its head or tail replaced at random that no split holds."""
    random, false, pending = np.random.default_rng(seed), true.copy(), np.arange(len(true))
    for _ in range(DRAWS):
        false[pending] = true[pending]
        entities = random.integers(scorer.sharding.entities, size=len(pending))
        false[pending, random.choice([HEAD, TAIL], len(pending))] = entities
        pending = pending[scorer.buckets.contains(false[pending])]
        if not len(pending):
            break
    if len(pending) == len(true):
        raise UserError("no false triple could be drawn; give `prepare` some in a false/ folder")
    return np.delete(false, pending, axis=0)


def _above_each_cut(scores: np.ndarray, true: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct scores, descending, and how many true and false triples score at least each."""
    distinct, place = np.unique(-scores.astype(np.float64), return_inverse=True)
    return -distinct, np.bincount(place, true).cumsum(), np.bincount(place, ~true).cumsum()


def best_threshold(scores: np.ndarray, true: np.ndarray) -> float:
    """The most accurate cut, halfway between two scores. A triple that scores above it is called true."""
    distinct, hits, false_alarms = _above_each_cut(scores, true)
    cuts = np.concatenate([[distinct[0]], (distinct[:-1] + distinct[1:]) / 2, [np.nextafter(distinct[-1], -np.inf)]])
    return float(cuts[np.concatenate([[0], hits - false_alarms]).argmax()])


def average_precision(scores: np.ndarray, true: np.ndarray) -> float:
    """The area under the precision-recall curve, as a sum of steps."""
    _, hits, false_alarms = _above_each_cut(scores, true)
    return float((np.diff(hits, prepend=0) * hits / (hits + false_alarms)).sum() / hits[-1])


def classify(tuning: Labelled, tested: Labelled, relations: int) -> np.ndarray:
    """Whether each tested triple is judged rightly. A relation that `tuning` lacks takes the threshold of all."""
    thresholds = np.full(relations, best_threshold(tuning.scores, tuning.true))
    order = tuning.relations.argsort()
    for rows in np.split(order, np.flatnonzero(np.diff(tuning.relations[order])) + 1):
        thresholds[tuning.relations[rows[0]]] = best_threshold(tuning.scores[rows], tuning.true[rows])
    return (tested.scores > thresholds[tested.relations]) == tested.true


def evaluate(
    scorer: Scorer, dataset: Dataset, split: str, relations: np.ndarray | None, names: Sequence[str]
) -> dict[str, Any]:
    """Accuracy and AUC-PR on a split. False triples are the dataset's, or else drawn."""
    labelled, drawn = dict[str, Labelled](), False
    for part in dict.fromkeys(["valid", split]):
        true = np.concatenate(list(dataset.batches(part)))
        if dataset.triples.get(f"{part}_false"):
            false = np.concatenate(list(dataset.batches(f"{part}_false")))
        else:
            false, drawn = draw_false(scorer, true, (len(labelled),)), True
        labelled[part] = Labelled.of(scorer, true, false)
    tested = labelled[split]
    right = classify(labelled["valid"], tested, len(names))
    chosen = np.isin(tested.relations, tested.relations if relations is None else relations)
    if not tested.true[chosen].any():
        raise UserError(f"the {split} split has no true triple of the chosen relations")
    counts, hits = np.bincount(tested.relations[chosen]), np.bincount(tested.relations[chosen], right[chosen])
    return {
        "split": split,
        "protocol": "classification",
        "accuracy": float(right[chosen].mean()),
        "auc_pr": average_precision(tested.scores[chosen], tested.true[chosen]),
        "queries": int(chosen.sum()),
        "true": int(tested.true[chosen].sum()),
        "false": int((~tested.true[chosen]).sum()),
        "false_triples": "drawn" if drawn else "given",
        "by_relation": {
            names[r]: {"accuracy": float(hits[r] / counts[r]), "queries": int(counts[r])}
            for r in np.flatnonzero(counts).tolist()
        },
    }
