"""A counting sort of answers by relation. It runs beside training, so on one thread and on numpy's memory."""

import numpy as np
import torch
from torch import Tensor

from bigkge.kernels.cpu.launch import Array, Kernel


def answers_by_relation(keys: Tensor, starts: Tensor, counts: Tensor, relations: int) -> tuple[Tensor, Tensor]:
    bounds = np.zeros(relations + 1, np.int64)
    _advance(1, 0, keys, starts, counts, bounds[1:], None)
    answers = torch.from_numpy(np.empty(bounds.cumsum(out=bounds)[-1], np.int32))
    _advance(1, 0, keys, starts, counts, bounds[:-1].copy(), answers)
    return answers, torch.from_numpy(bounds)


@Kernel
def _advance(task: int, thread: int, keys: Array, starts: Array, counts: Array, ends: Array, answers: Array) -> None:
    """Move each relation's end on by its entries' counts, and write their entities on the way if there is room to."""
    relations = ends.shape[0]
    for entity in range(starts.shape[0] - 1):
        for entry in range(starts[entity], starts[entity + 1]):
            relation = keys[entry] - entity * relations
            first = ends[relation]
            ends[relation] = first + int(counts[entry])
            if answers is not None:
                for place in range(first, ends[relation]):
                    answers[place] = entity
