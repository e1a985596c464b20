"""Ranks summed into MRR, mean rank and Hits@k: overall, by side, by category and by relation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigkge.models.base import SIDES
from bigkge.models.relations import CATEGORIES, Relations

HITS = (1, 3, 10)
MEASURES = ("mrr", "mean_rank", *(f"hits@{k}" for k in HITS))


class RankSums:
    """Running sums for each side and relation, so that no rank has to be kept."""

    def __init__(self, relations: Relations) -> None:
        self._categories = relations.categories
        self._sums = np.zeros((len(SIDES), len(relations), 2 + len(MEASURES)))  # queries, those tied, the measures

    def add(self, relations: np.ndarray, rivals: np.ndarray) -> None:
        """`rivals` is (sides, 2, triples): how many were better, and how many tied. Ties take the mean rank."""
        for sums, (better, tied) in zip(self._sums, rivals, strict=True):
            rank = 1 + better + tied / 2
            np.add.at(sums, relations, np.stack([rank > 0, tied > 0, 1 / rank, rank, *(rank <= k for k in HITS)], 1))

    def overall(self) -> dict[str, Any]:
        return _means(self._sums)

    def breakdowns(self, names: Sequence[str]) -> dict[str, Any]:
        def by_side(sums: np.ndarray) -> dict[str, Any]:
            return {side: _means(part) for side, part in zip(SIDES, sums, strict=True)}

        categories = {name: self._sums[:, self._categories == index] for index, name in enumerate(CATEGORIES)}
        asked = np.flatnonzero(self._sums[0, :, 0]).tolist()
        return {
            "by_side": by_side(self._sums),
            "by_category": {
                name: _means(sums) | {"by_side": by_side(sums)} for name, sums in categories.items() if sums.any()
            },
            "by_relation": {
                names[r]: _means(self._sums[:, r]) | {"category": CATEGORIES[self._categories[r]]} for r in asked
            },
        }


def _means(sums: np.ndarray) -> dict[str, Any]:
    queries, tied, *totals = sums.reshape(-1, sums.shape[-1]).sum(0).tolist()
    means = {measure: total / queries for measure, total in zip(MEASURES, totals, strict=True)}
    return means | {"queries": int(queries), "queries_with_ties": int(tied)}


def chance(entities: int) -> dict[str, float]:
    """What a random order of this many candidates would get."""
    harmonic = float((1 / np.arange(1, min(entities, 1000) + 1)).sum() + np.log(max(entities + 0.5, 1000.5) / 1000.5))
    hits = {f"hits@{k}": min(k / entities, 1.0) for k in HITS}
    return {"mrr": harmonic / entities, "mean_rank": (entities + 1) / 2, **hits}
