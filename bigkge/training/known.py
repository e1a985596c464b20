"""The training triples among a visit's entities, indexed to mask negatives and to sample graph context."""

from dataclasses import dataclass

import numba
import numpy as np
import torch
from torch import Tensor

MAX_KEY = 2**63 - 1  # entities² × relations must stay within it


@dataclass(frozen=True)
class KnownAnswers:
    """For one side, every `(anchor, relation, answer)` as a single sorted integer."""

    keys: Tensor  # (triples,)
    starts: Tensor  # (entities + 1,) where each anchor's keys begin
    relations: int
    places: np.ndarray  # (entities,) working space, all -1 between calls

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
        places = np.full(entities, -1, np.int32)
        return KnownAnswers(torch.from_numpy(keys).to(device), torch.from_numpy(starts).to(device), relations, places)

    @property
    def entities(self) -> int:
        return len(self.starts) - 1

    def mask(self, anchors: Tensor, relation: Tensor, negatives: Tensor) -> Tensor:
        """Which of a chunk's distinct negatives (chunks, negatives) complete a training triple, for each triple."""
        if self.keys.device.type != "cpu":
            return self.search(anchors, relation, negatives)
        masked = np.zeros((*anchors.shape, negatives.shape[1]), bool)
        arrays = (tensor.contiguous().numpy() for tensor in (self.keys, self.starts, anchors, relation, negatives))
        _mark(masked, self.places, self.relations, *arrays)
        return torch.from_numpy(masked)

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


@numba.njit(cache=True, nogil=True)
def _first_at_least(keys: np.ndarray, key: int, low: int, high: int) -> int:
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@numba.njit(cache=True, nogil=True)
def _mark(
    masked: np.ndarray,
    places: np.ndarray,
    relations: int,
    keys: np.ndarray,
    starts: np.ndarray,
    anchors: np.ndarray,
    relation: np.ndarray,
    negatives: np.ndarray,
) -> None:
    entities, count = len(places), negatives.shape[1]
    for chunk in range(len(anchors)):
        for place in range(count):
            places[negatives[chunk, place]] = place
        for row in range(anchors.shape[1]):
            anchor, cells = anchors[chunk, row], masked[chunk, row]
            base = (anchor * relations + relation[chunk, row]) * entities
            low = _first_at_least(keys, base, starts[anchor], starts[anchor + 1])
            high = _first_at_least(keys, base + entities, low, starts[anchor + 1])
            if high - low <= 32 * count:
                for key in keys[low:high]:
                    if places[key - base] >= 0:
                        cells[places[key - base]] = True
            else:  # a hub: look the negatives up among its answers instead
                for place in range(count):
                    key = base + negatives[chunk, place]
                    cells[place] = keys[_first_at_least(keys, key, low, high - 1)] == key
        for place in range(count):
            places[negatives[chunk, place]] = -1
