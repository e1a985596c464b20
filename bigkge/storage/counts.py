"""How often each entity is the head, and the tail, of each relation in train. They are stored sparsely, by shard."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from bigkge.location import Location
from bigkge.storage.arrays import StoredFile, open_arrays, write_arrays
from bigkge.storage.buckets import Buckets
from bigkge.storage.edges import HEAD, TAIL
from bigkge.storage.sharding import Sharding

COUNTS = "counts.h5"
ROLES = {TAIL: "tail", HEAD: "head"}
LARGEST_TALLIED = 5  # entities are tallied by their exact count up to this one
MOST_TYPES = 255  # so that a type fits in a byte
MOST_CELLS = 1 << 16  # relations × types
PENDING_PER_ROW = 8  # triples that are gathered before they are counted


def types_kept_apart(relations: int) -> int:
    """How many types the counts tell apart. Those from the last of them on, the rarest, are taken as one."""
    return max(1, min(MOST_TYPES, MOST_CELLS // relations))


@dataclass(frozen=True)
class ShardCounts:
    """One entry for each entity of a shard and each relation that it answers, sorted by row and then by relation.

    Each array has the narrowest type that holds its values, since a visit reads them all.
    """

    sizes: np.ndarray  # (rows,) how many entries each has
    relations: np.ndarray
    counts: np.ndarray

    @staticmethod
    def of(rows: np.ndarray, relations: np.ndarray, counts: np.ndarray, size: int) -> "ShardCounts":
        return ShardCounts.narrowed(np.bincount(rows, minlength=size), relations, counts)

    @staticmethod
    def narrowed(*parts: np.ndarray) -> "ShardCounts":
        return ShardCounts(*(part.astype(np.min_scalar_type(int(part.max(initial=0)))) for part in parts))

    @property
    def rows(self) -> np.ndarray:
        """Each entry's row."""
        return np.arange(len(self.sizes)).repeat(self.sizes)

    def of_rows(self, rows: np.ndarray) -> "ShardCounts":
        """The counts of some ascending rows, as if they were a shard."""
        is_chosen = np.zeros(len(self.sizes), bool)
        is_chosen[rows] = True
        entries = np.flatnonzero(is_chosen.repeat(self.sizes))
        return ShardCounts(self.sizes[rows], self.relations[entries], self.counts[entries])


CountShard = Callable[[int, int], ShardCounts]  # of a shard and a column


def count_shard(buckets: Buckets, shard: int, column: int) -> ShardCounts:
    """Count the training triples that have one of a shard's entities as their head (or tail)."""
    relations = buckets.relation_counts.shape[1]
    keys, counts, pending = np.empty(0, np.int64), np.empty(0, np.int64), list[np.ndarray]()

    def add_pending() -> tuple[np.ndarray, np.ndarray]:
        more, how_often = np.unique(np.concatenate([keys[:0], *pending]), return_counts=True)
        pending.clear()
        if not len(keys):
            return more, how_often
        joined, places = np.unique(np.concatenate([keys, more]), return_inverse=True)
        return joined, np.bincount(places, np.concatenate([counts, how_often]))

    for rows, relation, _ in buckets.touching(shard, column, ["train"]):
        pending.append(rows * np.int64(relations) + relation)
        if sum(map(len, pending)) > max(len(keys), PENDING_PER_ROW * buckets.sharding.rows):  # so the time stays linear
            keys, counts = add_pending()
    keys, counts = add_pending()
    return ShardCounts.of(*np.divmod(keys, relations), counts, buckets.sharding.size(shard))


@dataclass(frozen=True)
class Tally:
    """For one role, a summary of the counts by relation and by type of entity."""

    entities: np.ndarray  # (relations, types, LARGEST_TALLIED + 1) how many have a count of 0, of 1, and so on
    triples: np.ndarray  # (relations, types) the sum of all the counts


def write_counts(
    path: Path, sharding: Sharding, relations: int, count: CountShard, types: Iterable[np.ndarray], type_count: int
) -> str:
    """Write the file that `Counts` reads, and give its checksum.

    `types` numbers each entity's, the commonest first, in batches of consecutive ids.
    """
    shape = relations, min(type_count, types_kept_apart(relations))

    def arrays(types_of: Callable[[int], np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        yield from ((f"types/{shard}", types_of(shard)) for shard in range(sharding.shards))
        for column, role in ROLES.items():
            tally = Tally(np.zeros((*shape, LARGEST_TALLIED + 1), np.int64), np.zeros(shape, np.int64))
            for shard in range(sharding.shards):
                own, counted = types_of(shard), count(shard, column)
                yield from ((f"{role}/{shard}/{name}", array) for name, array in vars(counted).items())
                cells = counted.relations * np.int64(shape[1]) + own.repeat(counted.sizes)
                tally.triples[:] += (
                    np.bincount(cells, counted.counts, tally.triples.size).reshape(shape).astype(np.int64)
                )
                cells = cells * (LARGEST_TALLIED + 2) + np.minimum(counted.counts, LARGEST_TALLIED + 1)
                by_count = np.bincount(cells, minlength=tally.triples.size * (LARGEST_TALLIED + 2)).reshape(*shape, -1)
                tally.entities[:] += by_count[..., :-1]
                tally.entities[..., 0] += np.bincount(own, minlength=shape[1]) - by_count.sum(-1)
            yield f"{role}/entities", tally.entities
            yield f"{role}/triples", tally.triples

    with TemporaryFile(dir=path.parent) as spill:
        _spill_by_shard(spill, sharding, (np.minimum(batch, shape[1] - 1).astype(np.uint8) for batch in types))

        def types_of(shard: int) -> np.ndarray:
            spill.seek(shard * sharding.rows)
            return np.frombuffer(spill.read(sharding.size(shard)), np.uint8)

        return write_arrays(path, arrays(types_of))


def _spill_by_shard(file: IO[bytes], sharding: Sharding, batches: Iterable[np.ndarray]) -> None:
    """Write a byte for each entity, given in the order of their ids, as a matrix (shards, rows)."""
    done = 0
    for batch in batches:
        shards, rows = sharding.locate(np.arange(done, done := done + len(batch)))
        order = shards.astype(np.uint16).argsort(kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
            file.seek(shards[own[0]] * sharding.rows + rows[own[0]])
            file.write(batch[own].tobytes())


@dataclass(frozen=True)
class Counts:
    """Reads a run's counts. A run of format version 1 has no file of them, and no prior: its edges are counted."""

    folder: Location
    stored: StoredFile | None
    buckets: Buckets

    def of(self, shards: Sequence[int], column: int) -> Iterator[tuple[ShardCounts, np.ndarray]]:
        """Each shard's counts as heads (or tails), with the types of its entities."""
        if self.stored is None:
            for shard in shards:
                yield count_shard(self.buckets, shard, column), np.zeros(self.buckets.sharding.size(shard), np.uint8)
            return
        with open_arrays(self.folder, self.stored) as file:
            for shard in shards:
                role, types = ROLES[column], file.read(f"types/{shard}")
                if file.has(f"{role}/counts"):  # in format version 2
                    rows, relations, counts = file.read(f"{role}/counts/{shard}")
                    yield ShardCounts.of(rows, relations, counts, len(types)), types
                else:
                    yield (
                        ShardCounts(*(file.read(f"{role}/{shard}/{part.name}") for part in fields(ShardCounts))),
                        types,
                    )

    def tally(self, column: int) -> Tally:
        assert self.stored is not None
        with open_arrays(self.folder, self.stored) as file:
            return Tally(file.read(f"{ROLES[column]}/entities"), file.read(f"{ROLES[column]}/triples"))
