"""Path rules: "where this chain of relations joins two entities, so does that relation", with how often they hold.

They are counted from a sample of each relation's anchors, and only from entities that have an answer, as the anchor of
a query does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bigkge.evidence.adjacency import MappedGraph, in_threads
from bigkge.kernels import walks
from bigkge.kernels.walks import BODY, CASES, LONGEST, RULE_KEY, SMOOTHING, SUPPORT, Room, RuleIndex

HASH_SLOTS = 1 << 16
LEAST_SUPPORT, LEAST_CONFIDENCE = 2, 0.001
RULES_IN_ALL, MOST_RULES = 1_000_000, 4096  # the second for each direction
# The longest path that is followed in a graph with at most so many edges for each entity.
LONGEST_BY_DEGREE = {6: 4, 16: 3}
DIRECTION = BODY + LONGEST  # the column after a mined rule's own


def longest_path(entities: int, triples: int) -> int:
    return next((length for degree, length in LONGEST_BY_DEGREE.items() if 2 * triples <= degree * entities), 2)


@dataclass(frozen=True)
class Rules:
    """A row for each rule, as `walks.mine` makes it and with its direction, sorted by that and then by key."""

    table: np.ndarray
    directions: int
    longest: int

    @staticmethod
    def joined(parts: Sequence[np.ndarray], directions: int, longest: int) -> "Rules":
        table = np.concatenate([np.empty((0, DIRECTION + 1), np.int64), *parts])
        return Rules(table[np.lexsort((table[:, RULE_KEY], table[:, DIRECTION]))], directions, longest)

    @cached_property
    def index(self) -> RuleIndex:
        starts = np.searchsorted(self.table[:, DIRECTION], np.arange(self.directions + 1))
        return RuleIndex(starts, *(self.table[:, column].copy() for column in (RULE_KEY, SUPPORT, CASES)))

    def best(self, count: int) -> list[tuple[int, list[int], float, int]]:
        """The most confident rule of each of a few relations: its direction, body, confidence and support."""
        confidence = self.table[:, SUPPORT] / (self.table[:, CASES] + SMOOTHING)
        order = np.argsort(-confidence, kind="stable")
        firsts = order[np.sort(np.unique(self.table[order, DIRECTION] // 2, return_index=True)[1])[:count]]
        return [
            (row[DIRECTION], [step for step in row[BODY:DIRECTION] if step >= 0], own, row[SUPPORT])
            for row, own in zip(self.table[firsts].tolist(), confidence[firsts].tolist(), strict=True)
        ]


def mine(graph: MappedGraph, asked: Sequence[int], directions: int, longest: int) -> list[np.ndarray]:
    """The rules of some directions, as rows of `Rules.table`."""
    mined = []

    def mine_one(direction: int, room: Room) -> np.ndarray:
        anchors, table = graph.anchors(direction), np.zeros((HASH_SLOTS, DIRECTION), np.int64)
        room.sizes[:] = 0
        graph.in_pieces(
            len(anchors), lambda some: walks.mine(graph.adjacency, direction, anchors[some], longest, room, table)
        )
        table = table[table[:, SUPPORT] >= LEAST_SUPPORT]
        confidence = table[:, SUPPORT] / (table[:, CASES] + SMOOTHING)
        # Where every triple's reverse is there, as in a symmetric relation, that is the triple itself and no evidence.
        is_itself = (
            (table[:, BODY] == direction ^ 1) & (table[:, BODY + 1] < 0) & (table[:, SUPPORT] == table[:, CASES])
        )
        kept = np.flatnonzero((confidence >= LEAST_CONFIDENCE) & ~is_itself)
        kept = kept[np.lexsort((table[kept, RULE_KEY], -(confidence * table[:, SUPPORT])[kept]))]
        table = table[kept[: min(MOST_RULES, RULES_IN_ALL // directions + 1)]]
        return np.column_stack([table, np.full(len(table), direction)])

    def work(number: int, threads: int) -> None:
        room = Room.make()
        mined.extend([mine_one(direction, room) for direction in asked[number::threads]])

    in_threads(work, len(asked))
    return mined
