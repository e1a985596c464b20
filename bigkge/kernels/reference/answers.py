"""Sorts a table of answer counts by relation, so that answers can be drawn in proportion to their counts."""

import numpy as np
import torch
from torch import Tensor


def answers_by_relation(keys: Tensor, starts: Tensor, counts: Tensor, relations: int) -> tuple[Tensor, Tensor]:
    if keys.is_cpu:  # in numpy, because this runs beside training, where torch would start a second pool of threads
        entities, relation = np.divmod(keys.numpy().repeat(counts.numpy().astype(np.int64)), relations)
        bounds = np.concatenate([[0], np.bincount(relation, minlength=relations).cumsum()])
        return torch.from_numpy(entities.astype(np.int32)[relation.argsort(kind="stable")]), torch.from_numpy(bounds)
    by_relation, order = (keys % relations).int().sort(stable=True)
    repeats = counts.long()[order]
    firsts = torch.searchsorted(by_relation, torch.arange(relations + 1, device=keys.device, dtype=torch.int32))
    before = torch.cat([repeats.new_zeros(1), repeats.cumsum(0)])
    return (keys // relations).int()[order].repeat_interleave(repeats), before[firsts]
