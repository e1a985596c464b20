"""A counting sort of answers by relation. It runs beside training, so on one thread and on numpy's memory."""

import numpy as np
import torch
from torch import Tensor

from bigkge.kernels.cpu.launch import Array, Kernel


def answers_by_relation(answered: Tensor, starts: Tensor, counts: Tensor, relations: int) -> tuple[Tensor, Tensor]:
    bounds = np.zeros(relations + 1, np.int64)
    _add_up(1, 0, answered, counts, bounds[1:])
    answers = torch.from_numpy(np.empty(bounds.cumsum(out=bounds)[-1], np.int32))
    _place(1, 0, answered, starts, counts, bounds[:-1].copy(), answers)
    return answers, torch.from_numpy(bounds)


@Kernel
def _add_up(task: int, thread: int, answered: Array, counts: Array, totals: Array) -> None:
    for entry in range(answered.shape[0]):
        totals[answered[entry]] += int(counts[entry])


@Kernel
def _place(task: int, thread: int, answered: Array, starts: Array, counts: Array, ends: Array, answers: Array) -> None:
    """Write each entry's entity at its relation's end, and move that on."""
    for entity in range(starts.shape[0] - 1):
        for entry in range(starts[entity], starts[entity + 1]):
            first, count = ends[answered[entry]], int(counts[entry])
            ends[answered[entry]] = first + count
            # Most counts are 1 to 3. These three stores cover those, with no branch to mispredict.
            answers[first] = answers[first + count // 2] = answers[first + count - 1] = entity
            if count > 3:
                for place in range(first + 1, first + count - 1):
                    answers[place] = entity
