"""Has the scorers' processes walk the training graph, each for its share of the work."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bigkge.evidence import rules
from bigkge.evidence.adjacency import QUERIES_A_WATCHED_TASK, MappedGraph, in_threads
from bigkge.evidence.rules import Rules
from bigkge.inference.scorer import Scorer, ScorerGroup
from bigkge.kernels import walks
from bigkge.storage.arrays import StoredFile, open_arrays
from bigkge.storage.buckets import local_file

MOST_RECORDS = 1 << 17  # paths that are kept to explain one query's answers


@dataclass(frozen=True)
class Walker:
    """What a process needs to know to walk a run's graph."""

    graph_file: StoredFile
    longest: int
    room: int  # the bytes of the graph that it may hold
    rules_file: StoredFile | None = None  # None until they are mined

    def opened(self, scorer: Scorer) -> "OpenWalker":
        """The files, which stay open as long as the scorer."""
        if (own := _opened.get(scorer)) is None or own.walker != self:
            own = _opened[scorer] = OpenWalker(self, scorer)
        return own

    def mine(self, scorers: ScorerGroup, asked: Sequence[int]) -> list[np.ndarray]:
        """The rules of some directions, as rows of `Rules.table`."""
        return [table for part in scorers(_mine_own_share, self, asked) for table in part]

    def gather(
        self, scorers: ScorerGroup, queries: np.ndarray, given: np.ndarray, more: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `given` candidates of some queries with `more` beside them, and their features: see `walks.gather`."""
        parts = scorers(_gather_own_share, self, queries, given, more)
        order = np.concatenate([np.arange(number, len(queries), len(parts)) for number in range(len(parts))]).argsort()
        candidates, features = (np.concatenate(part)[order] for part in zip(*parts, strict=True))
        return candidates, features


class OpenWalker:
    def __init__(self, walker: Walker, scorer: Scorer) -> None:
        self.walker, self._folder = walker, scorer.snapshot.graph.folder
        self.directions = 2 * len(scorer.snapshot.graph.relations)
        self.graph = MappedGraph(local_file(self._folder, walker.graph_file, scorer.scratch), walker.room)

    @cached_property
    def rules(self) -> Rules:
        assert self.walker.rules_file is not None
        with open_arrays(self._folder, self.walker.rules_file) as file:
            return Rules(file.read("rules"), self.directions, self.walker.longest)

    def gather(self, queries: np.ndarray, given: np.ndarray, more: int) -> tuple[np.ndarray, np.ndarray]:
        candidates = np.pad(given, ((0, 0), (0, more)), constant_values=-1)
        features = np.zeros((*candidates.shape, walks.FEATURES), np.float32)
        graph, index, queries = self.graph, self.rules.index, np.array(queries, np.int64, order="C")

        def work(number: int, threads: int) -> None:
            own, room = (
                slice(len(queries) * number // threads, len(queries) * (number + 1) // threads),
                walks.Room.make(),
            )

            def piece(some: slice) -> None:
                outputs = candidates[own][some], features[own][some]
                walks.gather(
                    graph.adjacency, index, self.walker.longest, queries[own][some], given.shape[1], room, *outputs
                )

            graph.in_pieces(own.stop - own.start, piece)

        in_threads(work, len(queries) // QUERIES_A_WATCHED_TASK)
        return candidates, features

    def paths(self, anchor: int, direction: int, answers: np.ndarray) -> np.ndarray:
        """The records of all the evidence for some answers to one query."""
        room, query = walks.Room.make(MOST_RECORDS), np.array([[anchor, direction, -1]])
        outputs = np.array([answers], np.int64), np.zeros((1, len(answers), walks.FEATURES), np.float32)
        arguments = self.graph.adjacency, self.rules.index, self.walker.longest, query, len(answers), room
        self.graph.in_pieces(1, lambda _: walks.gather(*arguments, *outputs))
        return room.records[: room.sizes[walks.RECORDS]]


_opened: weakref.WeakKeyDictionary[Scorer, OpenWalker] = weakref.WeakKeyDictionary()


def _own_share(scorer: Scorer) -> slice:
    return slice(scorer.shards.start, None, scorer.shards.step)


def _mine_own_share(scorer: Scorer, walker: Walker, asked: Sequence[int]) -> list[np.ndarray]:
    opened = walker.opened(scorer)
    return rules.mine(opened.graph, asked[_own_share(scorer)], opened.directions, walker.longest)


def _gather_own_share(
    scorer: Scorer, walker: Walker, queries: np.ndarray, given: np.ndarray, more: int
) -> tuple[np.ndarray, np.ndarray]:
    return walker.opened(scorer).gather(queries[_own_share(scorer)], given[_own_share(scorer)], more)
