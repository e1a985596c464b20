"""Samples of a run's triples. A sample depends on the triples, and not on how they are stored."""

from collections.abc import Iterator

import numpy as np

from bigkge.storage.bucketing import BATCH_ROWS
from bigkge.storage.buckets import Buckets
from bigkge.storage.edges import HEAD, RELATION
from bigkge.storage.sharding import scramble

TRIPLES_AT_ONCE = 1 << 15


def training_triples(buckets: Buckets) -> Iterator[np.ndarray]:
    for shard in range(buckets.sharding.shards):
        for rows, relation, tails in buckets.touching(shard, HEAD, ["train"]):
            triples = np.stack([buckets.sharding.ids_at(shard, rows), relation, tails], axis=1)
            yield from (triples[start : start + TRIPLES_AT_ONCE] for start in range(0, len(triples), TRIPLES_AT_ONCE))


def sample_of_train(buckets: Buckets, about: int) -> np.ndarray:
    """About so many training triples, in random order."""
    share = about / buckets.relation_counts[0].sum()
    kept = np.concatenate([own[scramble(*own.T) / 2.0**64 < share] for own in training_triples(buckets)])
    return kept[scramble(1, *kept.T).argsort()]


def sample_of_valid(buckets: Buckets, most: int) -> np.ndarray:
    """At most so many of valid's triples, in random order. Common relations give way first."""
    kept = np.empty((0, 3), np.int64)
    for triples in buckets.held_out("valid", BATCH_ROWS):
        kept = np.concatenate([kept, triples])
        kept = kept[np.lexsort((scramble(*kept.T), kept[:, RELATION]))]
        place = np.arange(len(kept)) - np.searchsorted(kept[:, RELATION], kept[:, RELATION])
        kept = kept[place.argsort(kind="stable")[:most]]
    return kept[scramble(1, *kept.T).argsort()]
