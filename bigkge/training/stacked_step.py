"""The step of models whose relations are matrices or networks, or whose entities have context.

It is autograd, but over both sides at once and with one gather, so it takes half the operations or fewer.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bigkge.kernels import attend_to_context, context_gradients
from bigkge.kernels.reference.context import Context
from bigkge.models.base import OTHER, SIDES, Query, SampledContext
from bigkge.training.batches import Batch
from bigkge.training.known import random_turns
from bigkge.training.parameters import RowTable
from bigkge.training.steps import AutogradStep


@dataclass(frozen=True)
class StackedStep(AutogradStep):
    """For a model that has `score_both_sides`, or whose queries come from a pool."""

    def __call__(self, batch: Batch, queries: Tensor | None) -> Tensor:
        model, ids = self.model, torch.cat([batch.entities, batch.negatives], dim=2)
        vectors, sizes = model.embed(self.entities[ids]), [batch.entities.shape[2], batch.negatives.shape[2]]
        if queries is None:
            context = self._context(batch, ids) if model.neighbours else None
            positive, negative = model.score_both_sides(vectors, batch.relation, context)
        else:
            query, (answers, negatives) = Query(queries.flatten(0, 1), "tail"), vectors.flatten(0, 1).split(sizes, 1)
            positive, negative = model.match_pairs(query, answers), model.match(query, negatives)
        masked, weights = self.masks(batch).flatten(0, 2), batch.weights.flatten()
        total = self.loss(positive.flatten(), negative.flatten(0, 1), masked, weights, batch.offsets)
        return self._backward(total, batch, *vectors[:, :, : sizes[0]])

    def _context(self, batch: Batch, ids: Tensor) -> SampledContext:
        """The neighbours of `ids`, without the triples being trained, which would give themselves away."""
        parts = batch.entities, batch.negatives
        turns = torch.cat([random_turns(part.shape, self.generator) for part in parts], dim=2)
        roles = zip((self.known[OTHER[role]] for role in SIDES), ids, turns, strict=True)
        sampled = [known.sample(own, self.model.neighbours, own_turns) for known, own, own_turns in roles]
        others, relation, present = (torch.stack(part) for part in zip(*sampled, strict=True))
        trained = slice(batch.entities.shape[2])
        is_other = others[:, :, trained] != batch.entities.flip(0).unsqueeze(-1)
        present[:, :, trained].logical_and_(is_other | (relation[:, :, trained] != batch.relation.unsqueeze(-1)))
        rows, relation, present = (part.flatten(1, 2) for part in (self.entities.rows_of(others), relation, present))
        (quaternions,) = self.model.relation_tables().values()
        context = Context(self.entities.vectors.data, quaternions.data, rows, relation, present)
        return SampledContext(partial(_Attend.apply, context, (self.entities.vectors, quaternions)), present)


class _Attend(torch.autograd.Function):
    """Attention over a context. The gradients of the context's rows go straight to their tables."""

    @staticmethod
    def forward(ctx: Any, context: Context, tables: tuple[RowTable, RowTable], probe: Tensor) -> Tensor:
        ctx.save_for_backward(probe)
        ctx.context, ctx.tables = context, tables
        return attend_to_context(probe, context)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        probe_grad, *pieces = context_gradients(ctx.saved_tensors[0], ctx.context, grad)
        for table, piece in zip(ctx.tables, pieces, strict=True):
            table.pieces.append(piece)
        return None, None, probe_grad
