"""The training triples among a visit's entities, indexed to mask negatives and to sample graph context."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bigkge.models.kernels.launch import Array, Kernel, subroutine, task_rows

MAX_KEY = 2**63 - 1  # entities² × relations must stay within it


@dataclass(frozen=True)
class KnownAnswers:
    """For one side, every `(anchor, relation, answer)` as a single sorted integer."""

    keys: Tensor  # (triples,)
    starts: Tensor  # (entities + 1,) where each anchor's keys begin
    relations: int

    @staticmethod
    def of(
        anchors: np.ndarray, relation: np.ndarray, answers: np.ndarray, entities: int, relations: int, device: str
    ) -> "KnownAnswers":
        keys = anchors.astype(np.int64)
        starts = np.concatenate([[0], np.bincount(keys, minlength=entities).cumsum()])
        for factor, term in ((relations, relation), (entities, answers)):
            keys *= factor
            keys += term
        keys.sort()
        return KnownAnswers(torch.from_numpy(keys).to(device), torch.from_numpy(starts).to(device), relations)

    @property
    def entities(self) -> int:
        return len(self.starts) - 1

    def mask(self, anchors: Tensor, relation: Tensor, negatives: Tensor) -> Tensor:
        """Which of a chunk's distinct negatives (chunks, negatives) complete a training triple, for each triple."""
        if self.keys.device.type != "cpu":
            return self.search(anchors, relation, negatives)
        (chunks, triples), count = anchors.shape, negatives.shape[1]
        masked = torch.zeros((chunks, triples, count), dtype=torch.bool)
        tables = torch.empty((torch.get_num_threads(), 8 << count.bit_length()), dtype=torch.long)
        step = max(64, count // 2)  # enough rows to repay filling a table
        arrays = self.keys, self.starts, anchors, relation, negatives, tables, masked
        _mark(chunks * -(-triples // step), masked.numel(), step, self.relations, *arrays)
        return masked

    def search(self, anchors: Tensor, relation: Tensor, negatives: Tensor) -> Tensor:
        """The same as `mask`, by a search for every cell, which suits a GPU."""
        wanted = ((anchors * self.relations + relation) * self.entities).unsqueeze(2) + negatives.unsqueeze(1)
        return self.keys[torch.searchsorted(self.keys, wanted).clamp_max_(len(self.keys) - 1)] == wanted

    def sample(self, anchors: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Up to `count` distinct triples of each anchor: answers, relations and which are there, (..., count)."""
        first = self.starts[anchors].unsqueeze(-1)
        degree = self.starts[anchors + 1].unsqueeze(-1) - first
        slots = torch.arange(count, device=anchors.device)
        turn = torch.randint(1 << 40, first.shape, generator=generator, device=anchors.device)
        picks = (turn + slots * degree.clamp_min(count) // count) % degree.clamp_min(1)
        keys = self.keys[(first + picks).clamp_max_(len(self.keys) - 1)]
        return keys % self.entities, keys // self.entities % self.relations, slots < degree


@subroutine
def _first_at_least(keys: Array, key: int, low: int, high: int) -> int:
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@subroutine
def _slot(tables: Array, worker: int, negatives: Array, chunk: int, entity: int) -> int:
    """Where an entity's place among the negatives is in an open hash table, or the empty slot where it would go."""
    last = tables.shape[1] - 1
    slot = (entity * 0x9E3779B1 >> 12) & last
    while tables[worker, slot] >= 0 and negatives[chunk, tables[worker, slot]] != entity:
        slot = (slot + 1) & last
    return slot


@Kernel
def _mark(
    task: int,
    worker: int,
    step: int,
    relations: int,
    keys: Array,
    starts: Array,
    anchors: Array,
    relation: Array,
    negatives: Array,
    tables: Array,
    masked: Array,
) -> None:
    entities, count = starts.shape[0] - 1, negatives.shape[1]
    chunk, block = divmod(task, -(-anchors.shape[1] // step))
    for slot in range(tables.shape[1]):
        tables[worker, slot] = -1
    for place in range(count):
        tables[worker, _slot(tables, worker, negatives, chunk, negatives[chunk, place])] = place
    for row in task_rows(block, step, anchors.shape[1]):
        anchor = anchors[chunk, row]
        base = (anchor * relations + relation[chunk, row]) * entities
        low = _first_at_least(keys, base, starts[anchor], starts[anchor + 1])
        high = _first_at_least(keys, base + entities, low, starts[anchor + 1])
        if high - low <= 32 * count:
            for index in range(low, high):
                place = tables[worker, _slot(tables, worker, negatives, chunk, keys[index] - base)]
                if place >= 0:
                    masked[chunk, row, place] = True
        else:  # a hub: look the negatives up among its answers instead
            for place in range(count):
                key = base + negatives[chunk, place]
                masked[chunk, row, place] = keys[_first_at_least(keys, key, low, high - 1)] == key
