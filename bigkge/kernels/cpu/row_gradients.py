"""Where a backward pass over triples puts its gradients. Those of a run of one relation are added up on the way."""

import numpy as np
import torch
from torch import Tensor

from bigkge.kernels.cpu.launch import Array, Kernel, ceil_div, subroutine
from bigkge.kernels.cpu.tile_memory import load, store
from bigkge.kernels.cpu.tiles import Tile
from bigkge.kernels.triples import RowGradients, Triples

TASK = 32  # triples; a run ends with its task, so that no two threads add to one sum


def run_backward(
    kernel: Kernel, triples: Triples, planes: tuple[int, int], *arguments: Tensor | float | None
) -> RowGradients:
    """Run a kernel `(task, thread, *arguments, slots, entity_grads, relation_grads)`.

    Triple `i` has the row `slots[i]` of `relation_grads`. Entities and relations have some `planes` each, and the two
    arrays of gradients are (2, rows, planes, width).
    """
    relation, dim, width = triples.relation.numpy(), triples.entities.shape[1], triples.relations[0].shape[1]
    begins = np.empty(len(relation), bool)
    np.not_equal(relation[1:], relation[:-1], out=begins[1:])
    begins[::TASK] = True
    rows = torch.from_numpy(np.concatenate([relation[begins], relation[begins] + triples.reciprocal]))
    entity_grads = triples.entities.new_empty((2 * len(relation), dim))
    relation_grads = torch.from_numpy(np.zeros((len(rows), len(triples.relations), width), np.float32))
    outputs = entity_grads.view(2, len(relation), planes[0], -1), relation_grads.view(2, len(rows) // 2, planes[1], -1)
    kernel(ceil_div(len(relation), TASK), entity_grads.numel(), *arguments, begins.cumsum() - 1, *outputs)
    return RowGradients((triples.answers.view(-1), entity_grads), [(rows, table) for table in relation_grads.unbind(1)])


@subroutine
def add_to(sums: Array, at: tuple[int, ...], x: Tile) -> None:
    store(sums, at, load(sums, at) + x)
