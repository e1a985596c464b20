"""Buckets of given triples, outside any run."""

import numpy as np

from bigkge.location import Location
from bigkge.storage.arrays import StoredFile
from bigkge.storage.bucketing import write_buckets
from bigkge.storage.buckets import EDGES, Buckets, file_checksum
from bigkge.storage.sharding import Sharding

ENTITIES, RELATIONS = 53, 4


def random_splits(seed=0):
    """Entity 0 is a hub, the last entity and the last relation are not in train, and test is empty."""
    drawn = np.random.default_rng(seed).integers([ENTITIES - 1, RELATIONS - 1, ENTITIES - 1], size=(500, 3))
    drawn[:100, 0] = 0
    triples = np.random.default_rng(seed).permutation(np.unique(drawn, axis=0))
    valid = np.concatenate([triples[:30], [[ENTITIES - 1, RELATIONS - 1, 0]]])
    return {"train": triples[30:], "valid": valid, "test": triples[:0]}


def bucket(folder, splits, shards, memory=1 << 30):
    def batches(split, rows):
        return (splits[split][start : start + 97] for start in range(0, len(splits[split]), 97))

    folder.mkdir(exist_ok=True)
    sharding, counts = Sharding(ENTITIES, shards, 3), {split: len(triples) for split, triples in splits.items()}
    write_buckets(folder / EDGES, batches, counts, sharding, RELATIONS, memory)
    return Buckets(Location.of(folder), StoredFile(EDGES, file_checksum(folder / EDGES)), sharding, folder)
