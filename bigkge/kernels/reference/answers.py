"""Sorts a table of answer counts by relation, so that answers can be drawn in proportion to their counts."""

import numpy as np
import torch
from torch import Tensor


def answers_by_relation(answered: Tensor, starts: Tensor, counts: Tensor, relations: int) -> tuple[Tensor, Tensor]:
    if answered.is_cpu:  # in numpy, because this runs beside training, where torch would start a second pool of threads
        entities = np.arange(len(starts) - 1, dtype=np.int32).repeat(np.diff(starts.numpy()))
        entities, relation = (part.repeat(counts.numpy().astype(np.int64)) for part in (entities, answered.numpy()))
        bounds = np.concatenate([[0], np.bincount(relation, minlength=relations).cumsum()])
        return torch.from_numpy(entities[relation.argsort(kind="stable")]), torch.from_numpy(bounds)
    by_relation, order = answered.sort(stable=True)
    repeats = counts.long()[order]
    firsts = torch.searchsorted(by_relation, torch.arange(relations + 1, device=answered.device, dtype=torch.int32))
    before = torch.cat([repeats.new_zeros(1), repeats.cumsum(0)])
    return (torch.searchsorted(starts, order, right=True, out_int32=True) - 1).repeat_interleave(repeats), before[
        firsts
    ]
