"""The training graph by entity, on disk: it is sorted in bounded memory, and read through a memory map."""

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np
import psutil
import torch

from bigkge.kernels.dispatch import thread_pool
from bigkge.kernels.walks import ENTITY_BITS, ENTITY_MASK, Adjacency
from bigkge.models.base import Side
from bigkge.storage.arrays import creating
from bigkge.storage.bucketing import MAX_PARTS, Sorter
from bigkge.storage.buckets import Buckets
from bigkge.storage.edges import HEAD, Edges
from bigkge.storage.sharding import scramble

BYTES_PER_EDGE = 64  # while a part is sorted: its triples, its keys and their order
DEGREE_BINS = 1 << 16
ANCHORS_IN_ALL, FEWEST_ANCHORS, MOST_ANCHORS = 200_000, 64, 4096  # that rules are mined from; for each direction
QUERIES_A_TASK, QUERIES_A_WATCHED_TASK = 256, 2


def direction_of(relation: np.ndarray, side: Side) -> np.ndarray:
    """The direction in which a relation is followed to the answers on one side."""
    return 2 * relation + (side == "head")


def write_adjacency(path: Path, buckets: Buckets, memory: int) -> None:
    """Write the file that `MappedGraph` reads. What doesn't fit in `memory` is spilled beside it."""
    entities, total = buckets.sharding.entities, 2 * int(buckets.relation_counts[0].sum())
    width, parts = entities // DEGREE_BINS + 1, min(total * BYTES_PER_EDGE // memory + 1, MAX_PARTS)
    part_of_bin = np.zeros(DEGREE_BINS, np.int64)
    if parts > 1:  # ranges of ids with about as many edges each
        degrees = sum(
            (np.bincount(own.head // width, minlength=DEGREE_BINS) for own in _both_ways(buckets)), part_of_bin
        )
        part_of_bin = (degrees.cumsum() - degrees).clip(max=total - 1) * parts // total
    directions = 2 * buckets.relation_counts.shape[1]
    most = min(max(ANCHORS_IN_ALL // directions, FEWEST_ANCHORS), MOST_ANCHORS)
    chance, anchors = most / buckets.relation_counts[1:].T.flatten().clip(min=1), []
    with creating(path) as file:
        starts, words = (
            file.create_dataset(name, (size,), np.int64) for name, size in (("starts", entities + 1), ("edges", total))
        )
        done, next_entity = 0, 0
        for part in Sorter(parts, 3, path.parent).regroup(
            _both_ways(buckets), lambda own: part_of_bin[own.head // width]
        ):
            if not len(part):
                continue
            word = part.relation.astype(np.int64) << ENTITY_BITS | part.tail
            order = np.lexsort((word, part.head))
            entity, direction = part.head[order], part.relation[order]
            words[done : done + len(word)] = word[order]
            _write_starts(starts, entity, done, next_entity, int(entity[-1]) + 1)
            done, next_entity = done + len(word), int(entity[-1]) + 1
            is_first = (np.diff(entity, prepend=-1) != 0) | (np.diff(direction, prepend=-1) != 0)
            pairs = np.stack([direction[is_first], entity[is_first]]).astype(np.int64)
            anchors.append(pairs[:, scramble(*pairs) / 2.0**64 < chance[pairs[0]]])
        _write_starts(starts, np.empty(0), done, next_entity, entities + 1)
        sample = np.hstack(anchors)
        file["anchors"] = sample[:, sample[0].argsort(kind="stable")]


def _write_starts(starts: h5py.Dataset, sources: np.ndarray, before: int, first: int, last: int) -> None:
    for low in range(first, last, DEGREE_BINS * 16):
        ids = np.arange(low, min(low + DEGREE_BINS * 16, last), dtype=np.int32)
        starts[low : low + len(ids)] = before + np.searchsorted(sources, ids)


def _both_ways(buckets: Buckets) -> Iterator[Edges[np.ndarray]]:
    """Each training triple from its head and from its tail: that entity, the direction, and the other entity."""
    for shard in range(buckets.sharding.shards):
        for rows, relation, tails in buckets.touching(shard, HEAD, ["train"]):
            heads = buckets.sharding.ids_at(shard, rows)
            for parts in (
                (heads, direction_of(relation, "tail"), tails),
                (tails, direction_of(relation, "head"), heads),
            ):
                yield Edges(np.stack(parts, axis=1, dtype=np.int32))


class MappedGraph:
    """An adjacency file. Of a file larger than `room`, the pages that walks have touched are given back as they go."""

    def __init__(self, path: Path, room: int) -> None:
        with path.open("rb") as raw, h5py.File(raw, "r") as file:
            self._map = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ)
            arrays = [
                np.frombuffer(self._map, np.int64, file[name].size, file[name].id.get_offset() or 0)
                for name in ("starts", "edges", "anchors")
            ]
        self.adjacency = Adjacency(arrays[0], arrays[1])
        self._anchors, self._room = arrays[2].reshape(2, -1), room
        if len(self._map) > room:
            self._map.madvise(mmap.MADV_RANDOM)

    def anchors(self, direction: int) -> np.ndarray:
        """A sample of the entities that have an edge in a direction."""
        return self._anchors[1, slice(*np.searchsorted(self._anchors[0], [direction, direction + 1]))]

    def degrees(self, ids: np.ndarray) -> np.ndarray:
        degrees = self.adjacency.starts[ids + 1] - self.adjacency.starts[ids]
        if len(self._map) > self._room:
            self._map.madvise(mmap.MADV_DONTNEED)
        return degrees

    def neighbours(self, anchors: np.ndarray, besides: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        """A sample of each anchor's neighbours in other directions, padded with -1, and how many each stands for."""
        ids, weights = np.full((len(anchors), most), -1), np.ones((len(anchors), most))

        def piece(some: slice) -> None:
            for row in range(len(anchors))[some]:
                edges = self.adjacency.edges[slice(*self.adjacency.starts[anchors[row] : anchors[row] + 2])]
                first, last = edges.searchsorted([besides[row] << ENTITY_BITS, besides[row] + 1 << ENTITY_BITS])
                count = len(edges) - (last - first)
                taken = np.arange(min(count, most)) * count // max(min(count, most), 1)
                own = np.unique(edges[taken + (taken >= first) * (last - first)] & ENTITY_MASK)
                ids[row, : len(own)], weights[row] = own, max(count / most, 1)

        self.in_pieces(len(anchors), piece)
        return ids, weights

    def in_pieces(self, count: int, work: Callable[[slice], None]) -> None:
        """Do `work` on slices of `count` queries, in order."""
        is_watched, process = len(self._map) > self._room, psutil.Process()
        size, before = (
            QUERIES_A_WATCHED_TASK if is_watched else QUERIES_A_TASK,
            process.memory_info().rss if is_watched else 0,
        )
        for start in range(0, count, size):
            work(slice(start, start + size))
            if is_watched and (process.memory_info().rss - before > self._room // 2 or start + size >= count):
                self._map.madvise(mmap.MADV_DONTNEED)


def in_threads(work: Callable[[int, int], None], most: int) -> None:
    """Call `work(number, threads)` on as many threads as torch has, and no more than `most`."""
    if (threads := min(torch.get_num_threads(), most)) <= 1:
        work(0, 1)
        return
    with thread_pool(threads) as pool:
        list(pool.map(work, range(threads), [threads] * threads))
