"""Sorts a dataset's triples into buckets by their two shards, once, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np

from bigkge.storage.arrays import creating
from bigkge.storage.sharding import Sharding, scramble

BYTES_PER_TRIPLE = 120  # while a part is being sorted
BATCH_ROWS = 1 << 18
HEAD, RELATION, TAIL, COUNT = range(4)  # the columns of an edge

Batches = Callable[[str, int], Iterable[np.ndarray]]


def write_buckets(
    path: Path, batches: Batches, triples: Mapping[str, int], sharding: Sharding, relations: int, memory: int
) -> None:
    """Write the file that `Buckets` reads. `batches(split, rows)` gives ids, (n, 3). Spills go beside `path`."""
    with creating(path) as file:
        for split, total in triples.items():
            parts = min(max(1, -(-total * BYTES_PER_TRIPLE // memory)), 2**15)
            edges: Iterable[np.ndarray] = map(_as_edges, batches(split, BATCH_ROWS))
            if split == "train":
                edges = _counted(file, edges, sharding.entities, relations, parts, path.parent)
            else:
                edges = _copied(file.create_dataset(f"{split}/triples", (total, 3), np.int32), edges)
            _write_split(file.create_group(f"{split}/buckets"), edges, total, sharding, parts, path.parent)


def _as_edges(triples: np.ndarray) -> np.ndarray:
    edges = np.zeros((len(triples), 4), np.int32)
    edges[:, :COUNT] = triples
    return edges


def _copied(dataset: h5py.Dataset, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    done = 0
    for edges in batches:
        dataset[done : done + len(edges)] = edges[:, :COUNT]
        done += len(edges)
        yield edges


def _regroup(
    batches: Iterable[np.ndarray], part_of: Callable[[np.ndarray], np.ndarray], parts: int, scratch: Path
) -> Iterator[np.ndarray]:
    """All the edges of part 0, then of part 1, and so on."""
    if parts == 1:
        yield np.concatenate([np.empty((0, 4), np.int32), *batches])
        return
    with TemporaryDirectory(dir=scratch) as folder:
        paths = [Path(folder, str(part)) for part in range(parts)]
        for batch in batches:
            for start in range(0, len(batch), BATCH_ROWS):
                edges = batch[start : start + BATCH_ROWS]
                part = part_of(edges).astype(np.uint16)
                edges = edges.take(part.argsort(kind="stable"), axis=0)
                bounds = pairwise([0, *np.bincount(part, minlength=parts).cumsum()])
                for path, (first, last) in zip(paths, bounds, strict=True):
                    with path.open("ab") as spill:
                        spill.write(edges[first:last].tobytes())
            del batch
        for path in filter(Path.exists, paths):
            yield np.fromfile(path, np.int32).reshape(-1, 4)
            path.unlink()


def _counted(
    file: h5py.File, batches: Iterable[np.ndarray], entities: int, relations: int, parts: int, scratch: Path
) -> Iterator[np.ndarray]:
    """Give each edge `count(h, r) + count(r, t)`, and store what is counted on the way."""
    distinct = {HEAD: np.zeros(relations, np.int64), TAIL: np.zeros(relations, np.int64)}
    triples, seen = np.zeros(relations, np.int64), np.zeros(entities, bool)

    def count(batches: Iterable[np.ndarray], column: int) -> Iterator[np.ndarray]:
        def pairs(edges: np.ndarray) -> np.ndarray:
            return edges[:, column].astype(np.int64) * relations + edges[:, RELATION]

        for edges in _regroup(batches, lambda edges: scramble(pairs(edges)) % np.uint64(parts), parts, scratch):
            unique, inverse, counts = np.unique(pairs(edges), return_inverse=True, return_counts=True)
            edges[:, COUNT] += counts.astype(np.int32)[inverse]
            distinct[column] += np.bincount(unique % relations, minlength=relations)
            seen[unique // relations] = True
            del unique, inverse, counts
            yield edges

    for edges in count(count(batches, HEAD), TAIL):
        triples += np.bincount(edges[:, RELATION], minlength=relations)
        yield edges
    file["relations"] = np.stack([triples, distinct[HEAD], distinct[TAIL]])
    file["seen"] = np.packbits(seen, bitorder="little")


def _write_split(
    group: h5py.Group, batches: Iterable[np.ndarray], total: int, sharding: Sharding, parts: int, scratch: Path
) -> None:
    buckets = sharding.shards**2
    span = (2**63 - 1) // buckets

    def keys(edges: np.ndarray) -> np.ndarray:
        """By bucket, and at random within it, so that any slice of a bucket is a fair sample."""
        bucket = sharding.locate(edges[:, HEAD])[0] * sharding.shards + sharding.locate(edges[:, TAIL])[0]
        return bucket * span + (scramble(sharding.seed, *edges.T[:COUNT]) % np.uint64(span)).astype(np.int64)

    stored = group.create_dataset("edges", (total, 4), np.int32)
    sizes, done = np.zeros(buckets, np.int64), 0
    for edges in _regroup(batches, lambda edges: keys(edges) // (span * buckets // parts + 1), parts, scratch):
        if len(edges):
            key = keys(edges)
            sizes += np.bincount(key // span, minlength=buckets)
            edges = edges.take(key.argsort(), axis=0)
            edges[:, [HEAD, TAIL]] //= sharding.shards
            stored[done : done + len(edges)] = edges
            done += len(edges)
    group["offsets"] = np.concatenate([[0], sizes.cumsum()])
