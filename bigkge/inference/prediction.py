"""The best answers to queries, and the nearest entities, by a running top-k over the shards."""

import numpy as np
import torch
from torch.nn import functional

from bigkge.inference.filters import Filter
from bigkge.inference.scan import Asked, passes, scan
from bigkge.inference.scorer import QUERY_BLOCK, Scorer, require_finite, vectors_of
from bigkge.kernels import push_top
from bigkge.models.base import OTHER, Model, Side


class TopK:
    """Each query's best entities so far. Equal scores go by id, so the order of the shards doesn't matter."""

    def __init__(self, queries: int, top: int, device: str = "cpu") -> None:
        self._scores = torch.full((queries, top), -torch.inf, dtype=torch.float32, device=device)
        self._ids = torch.full((queries, top), -1, device=device)

    def offer(self, queries: np.ndarray, ids: np.ndarray, scores: torch.Tensor) -> None:
        push_top(self._scores, self._ids, queries, ids, scores)

    def ordered(self) -> tuple[np.ndarray, np.ndarray]:
        """Ids and scores (queries, top), best first. The id is -1 where too few entities could answer."""
        ids, scores = self._ids.cpu().numpy(), self._scores.cpu().numpy()
        order = np.lexsort((ids, -scores))
        return np.take_along_axis(ids, order, 1), np.take_along_axis(scores, order, 1)


def top_answers(
    scorer: Scorer, asked: dict[Side, tuple[np.ndarray, np.ndarray]], top: int, allowed: Filter
) -> dict[Side, tuple[np.ndarray, np.ndarray]]:
    """For each side's anchors and relations, the ids and scores of the best answers, from one pass."""
    vectors = vectors_of(scorer.alone, {OTHER[side]: anchors for side, (anchors, _) in asked.items()})
    # A small matrix product takes less time than the bookkeeping around it. A model's own `match` may need more memory.
    size = QUERY_BLOCK * (4 if type(scorer.model).match is Model.match else 1)
    top = min(top, scorer.sharding.entities)
    best = {side: TopK(len(anchors), top, scorer.device) for side, (anchors, _) in asked.items()}
    queries = {side: Asked(np.arange(len(ids[0])), *ids, vectors[OTHER[side]]) for side, ids in asked.items()}
    for sides in passes(scorer, queries, size):
        for shard in scan(scorer, sides, allowed):
            for number, ids, scores in shard.tiles():
                best[shard.queries.side].offer(shard.queries.blocks[number].places, ids, scores)
            del shard
        del sides
    return {side: found.ordered() for side, found in best.items()}


def nearest(scorer: Scorer, entity: int, top: int, candidates: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The ids of the other entities with the highest cosine similarity, and that similarity."""
    target, best = torch.from_numpy(scorer.embeddings(np.array([entity]))), TopK(1, min(top, scorer.sharding.entities))
    for shard in scorer.shards:
        ids, vectors = scorer.sharding.ids(shard), torch.from_numpy(scorer.source.vectors(shard))
        similarity = torch.cat([functional.cosine_similarity(part, target) for part in vectors.split(1 << 13)])
        require_finite(similarity)
        similarity[(ids == entity) | (False if candidates is None else ~np.isin(ids, candidates))] = -torch.inf
        best.offer(np.zeros(1, np.int64), ids, similarity[None])
    ids, similarities = best.ordered()
    return ids[0], similarities[0]
