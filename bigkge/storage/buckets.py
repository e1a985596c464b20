"""Reads a run's triples by (head shard, tail shard)."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import xxhash

from bigkge.location import Location
from bigkge.storage.arrays import DamagedFile, StoredFile
from bigkge.storage.bucketing import BATCH_ROWS, HEAD, RELATION, TAIL
from bigkge.storage.sharding import Sharding

EDGES = "edges.h5"
SPLITS = ("train", "valid", "test")


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


class Buckets:
    """An edge is four int32: its head's row, its relation, its tail's row, and in train `count(h,r) + count(r,t)`."""

    def __init__(self, folder: Location, stored: StoredFile, sharding: Sharding, scratch: Path) -> None:
        """A file on S3 is downloaded to `scratch`, since it is read in many small pieces."""
        location, self.sharding = folder / stored.name, sharding
        if not location.exists():
            raise DamagedFile.at(location, "missing")
        self._path = scratch / stored.name if location.remote else Path(location.path)
        if not self._path.exists():
            with Location(str(self._path)).writing() as partial:
                location.copy_to(Location(str(partial)))
        if file_checksum(self._path) != stored.checksum:
            raise DamagedFile.at(location, "corrupt (it does not match its checksum)")
        with self._open() as file:
            self.relation_counts: np.ndarray = file["relations"][()]  # (3, relations): triples, heads, tails
            self._offsets = {split: file[f"{split}/buckets/offsets"][()] for split in SPLITS}
            # Edges are read at their place in the file: that is quick, and leaves HDF5's one lock to the shards.
            self._starts = {split: file[f"{split}/buckets/edges"].id.get_offset() for split in SPLITS}

    @contextmanager
    def _open(self) -> Iterator[h5py.File]:
        with self._path.open("rb") as raw, h5py.File(raw, "r") as file:
            yield file

    def sizes(self, split: str = "train") -> np.ndarray:
        """(head shards, tail shards)."""
        return np.diff(self._offsets[split]).reshape(self.sharding.shards, -1)

    def read(self, split: str, buckets: Iterable[tuple[int, int]]) -> np.ndarray:
        """The edges of some buckets, end to end."""
        offsets, numbers = self._offsets[split], [head * self.sharding.shards + tail for head, tail in buckets]
        return self._read(split, [(offsets[number], offsets[number + 1]) for number in numbers])

    def _read(self, split: str, ranges: list[tuple[int, int]]) -> np.ndarray:
        edges, done = np.empty((sum(last - first for first, last in ranges), 4), np.int32), 0
        with self._path.open("rb") as file:
            for first, last in ranges:
                if last > first:
                    file.seek(self._starts[split] + first * edges.strides[0])
                    file.readinto(edges[done : done + last - first].data)
                    done += last - first
        return edges

    def touching(self, shard: int, column: int, splits: Iterable[str] = SPLITS) -> Iterator[tuple[np.ndarray, ...]]:
        """The triples whose head (or tail) is in a shard, in pieces: its row, the relation, the other entity's id."""
        shards = self.sharding.shards
        others = np.arange(shards)
        numbers = shard * shards + others if column == HEAD else others * shards + shard
        for split in splits:
            firsts, sizes = self._offsets[split][numbers], np.diff(self._offsets[split])[numbers]
            before = sizes.cumsum() - sizes
            for start in range(0, sizes.sum(), BATCH_ROWS):
                low, high = (np.clip(bound - before, 0, sizes) for bound in (start, start + BATCH_ROWS))
                edges = self._read(split, list(zip(firsts + low, firsts + high, strict=True)))
                other = self.sharding.ids_at(others.repeat(high - low), edges[:, HEAD + TAIL - column])
                yield edges[:, column], edges[:, RELATION], other

    def held_out(self, split: str, rows: int) -> Iterator[np.ndarray]:
        """Valid's or test's triples as ids, in the dataset's order."""
        for start in range(0, self._offsets[split][-1], rows):
            with self._open() as file:
                triples = file[f"{split}/triples"][start : start + rows]
            yield triples.astype(np.int64)

    def in_train(self, ids: np.ndarray) -> np.ndarray:
        """Whether each entity is in a training triple."""
        with self._open() as file:
            return (file["seen"][()][ids >> 3] >> (ids & 7) & 1).astype(bool)

    def contains(self, triples: np.ndarray, splits: Iterable[str] = SPLITS) -> np.ndarray:
        """Whether each of some triples, given as ids, is in one of the splits."""
        found = np.zeros(len(triples), bool)
        shards, rows = self.sharding.locate(triples[:, HEAD])
        relations, entities = self.relation_counts.shape[1], self.sharding.entities
        for shard in np.unique(shards):
            here = np.flatnonzero(shards == shard)
            pairs, pair = np.unique(rows[here] * relations + triples[here, RELATION], return_inverse=True)
            for row, relation, tail in self.touching(shard, HEAD, splits):
                place, hit = find_sorted(pairs, row.astype(np.int64) * relations + relation)
                found[here] |= np.isin(pair * entities + triples[here, TAIL], place[hit] * entities + tail[hit])
        return found


def find_sorted(ascending: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each value stands in a sorted array that is not empty, and whether it is there at all."""
    place = np.searchsorted(ascending, values).clip(max=len(ascending) - 1)
    return place, ascending[place] == values
