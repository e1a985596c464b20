"""The baseline of counting: entities ordered by how often they answer a relation on a side in train.

Most entities have a count of 0, so the ranks come from the sorted counts, with no score for each candidate.
"""

import numpy as np

from bigkge.inference.scan import ShardScan

COUNT_SPAN = 1 << 32  # above any count, so that a group and a count make one sort key


def popular_rivals(shard: ShardScan, counts: np.ndarray) -> np.ndarray:
    """How many of a shard's rivals have a higher count than each query's answer, and how many the same: (2, queries).

    `counts` has the answers' own, in the order of the queries' places.
    """
    side, pair, types, relations = shard.queries.side, shard.queries.pair, shard.allowed.types, shard.counts.relations
    relation = shard.queries.pairs[pair] % relations
    _, answered, how_often = shard.entries  # all of a right type, since they answer the relation
    rivals = _above_and_level(answered, how_often, relation, counts)
    candidates = types.count_allowed(side, relations, shard.ids)[relation] if types else len(shard.rows)
    rivals[1] = np.where(counts == 0, candidates - rivals[0], rivals[1])

    known = shard.left_out
    known = known[shard.allowed.admits(side, shard.relations_of(known), shard.ids[known % len(shard.rows)])]
    known_counts = shard.counts_of(known).cpu().numpy().astype(np.int64)
    return rivals - _above_and_level(known // len(shard.rows), known_counts, pair, counts)


def _above_and_level(groups: np.ndarray, counts: np.ndarray, asked: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """How many counts of each asked group are above its level, and how many at it: (2, asked)."""
    keys = np.sort(groups * COUNT_SPAN + counts)
    first, after, end = (np.searchsorted(keys, asked * COUNT_SPAN + at) for at in (levels, levels + 1, COUNT_SPAN))
    return np.stack([end - after, after - first])
