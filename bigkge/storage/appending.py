"""Writes a run's counts and edges again with some more training triples, without sorting the old ones again."""

from pathlib import Path

import numpy as np

from bigkge.storage.arrays import creating
from bigkge.storage.bucketing import BATCH_ROWS, set_bits
from bigkge.storage.buckets import find_sorted
from bigkge.storage.counts import Counts, ShardCounts
from bigkge.storage.edges import HEAD, TAIL, Edges
from bigkge.storage.sharding import Sharding


class Appending:
    """Some new edges, by id, beside a run's. `sharding` has the new entities too, which only add rows to the shards."""

    def __init__(self, earlier: Counts, sharding: Sharding, edges: Edges[np.ndarray]) -> None:
        self._earlier, self._sharding, self.edges = earlier, sharding, edges
        self.relation_counts = earlier.buckets.relation_counts.copy()
        self.relation_counts[0] += np.bincount(edges.relation, minlength=self.relation_counts.shape[1])
        self._located = {column: sharding.locate(edges.entity(column).astype(np.int64)) for column in (HEAD, TAIL)}

    def count_shard(self, shard: int, column: int) -> ShardCounts:
        """A shard's counts with the new edges'. Once called for each shard and column, all else is counted too."""
        ((old, _),), relations = self._earlier.of([shard], column), self.relation_counts.shape[1]
        shards, rows = self._located[column]
        here, sizes = np.flatnonzero(shards == shard), np.zeros(self._sharding.size(shard), np.int64)
        sizes[: len(old.sizes)] = old.sizes
        pairs, pair, more = np.unique(
            rows[here] * relations + self.edges.relation[here], return_inverse=True, return_counts=True
        )
        keys = np.append(
            np.arange(0, len(old.sizes) * relations, relations).repeat(old.sizes) + old.relations,
            len(sizes) * relations,
        )
        (place, is_old), counts = find_sorted(keys, pairs), old.counts.astype(np.int32)
        counts[place[is_old]] += more[is_old]
        more[is_old] = counts[place[is_old]]
        self.edges.count[here] += more[pair]
        new_rows, new_relations = np.divmod(pairs[~is_old], relations)
        np.add.at(sizes, new_rows, 1)
        self.relation_counts[1 + (column == TAIL)] += np.bincount(new_relations, minlength=relations)
        relation = np.insert(old.relations.astype(np.int32), place[~is_old], new_relations)
        return ShardCounts.narrowed(sizes, relation, np.insert(counts, place[~is_old], more[~is_old]))

    def write_buckets(self, path: Path) -> None:
        """Write the file that `Buckets` reads. New edges go to their buckets' ends; old ones keep their `count`."""
        buckets, shards = self._earlier.buckets, self._sharding.shards
        bucket = self._located[HEAD][0] * shards + self._located[TAIL][0]
        new = Edges(self.edges.table.copy())
        new.head[:], new.tail[:] = self._located[HEAD][1], self._located[TAIL][1]
        with buckets.opened() as earlier, creating(path) as file:
            old, offsets = earlier["train/buckets/edges"], earlier["train/buckets/offsets"][()]
            places, table = np.sort(offsets[bucket + 1]), new.table[bucket.argsort(kind="stable")]
            stored = file.create_dataset("train/buckets/edges", (len(old) + len(new), old.shape[1]), np.int32)
            records = np.dtype((np.void, table.strides[0]))  # numpy moves those far more quickly than rows
            for start in range(0, len(old) + 1, 4 * BATCH_ROWS):
                first, last = np.searchsorted(places, [start, start + 4 * BATCH_ROWS])
                block = old[start : start + 4 * BATCH_ROWS].view(records)[:, 0]
                block = np.insert(block, places[first:last] - start, table[first:last].view(records)[:, 0])
                stored[start + first : start + first + len(block)] = block.view(np.int32).reshape(-1, old.shape[1])
            offsets[1:] += np.bincount(bucket, minlength=shards**2).cumsum()
            seen = np.zeros(self._sharding.entities // 8 + 1, np.uint8)
            seen[: len(earlier["seen"])] = earlier["seen"][()]
            set_bits(seen, np.union1d(self.edges.head, self.edges.tail))
            file["train/buckets/offsets"], file["relations"], file["seen"] = offsets, self.relation_counts, seen
            added = len(new) if new.weight is None else float(new.weight.sum(dtype=np.float64))
            file.attrs["mean_weight"] = float(f"{(buckets.mean_weight * len(old) + added) / len(stored):.4g}")
            for name in (
                f"{split}/{part}"
                for split in ("valid", "test")
                for part in ("triples", "buckets/edges", "buckets/offsets")
            ):
                file[name] = earlier[name][()]
