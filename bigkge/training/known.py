"""The training triples among a visit's entities, indexed to mask negatives and to sample graph context."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bigkge.kernels import known_mask, spread_edges
from bigkge.training.indexing import Array, as_int64, as_tensor, ascending, library_of, running_totals

MAX_KEY = 2**63 - 1  # entities² × relations must stay within it


@dataclass(frozen=True)
class KnownAnswers:
    """For one side, every `(anchor, relation, answer)` as a single sorted integer."""

    keys: Tensor  # (triples,)
    starts: Tensor  # (entities + 1,) where each anchor's keys begin
    relations: int

    @staticmethod
    def of(anchors: Array, relation: Array, answers: Array, entities: int, relations: int) -> "KnownAnswers":
        keys = as_int64(anchors)
        starts = running_totals(library_of(keys).bincount(keys, minlength=entities))
        for factor, term in ((relations, relation), (entities, answers)):
            keys *= factor
            keys += term
        return KnownAnswers(as_tensor(ascending(keys)), as_tensor(starts), relations)

    def mask(self, anchors: Tensor, relation: Tensor, negatives: Tensor) -> Tensor:
        """Which of a chunk's distinct negatives (chunks, negatives) complete a training triple, for each triple."""
        return known_mask(self.keys, self.starts, self.relations, anchors, relation, negatives)

    def sample(self, anchors: Tensor, count: int, turns: Tensor) -> list[Tensor]:
        """Up to `count` distinct triples of each anchor: answers, relations and which are there, (..., count)."""
        parts = spread_edges(self.keys, self.starts, self.relations, anchors.flatten(), turns.flatten(), count)
        return [part.view(*anchors.shape, count) for part in parts]


def random_turns(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """What makes `KnownAnswers.sample` random: a number for each anchor."""
    return torch.randint(1 << 40, tuple(shape), generator=generator, device=generator.device)
