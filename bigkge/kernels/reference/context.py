"""GCRot3DE's context in training: attention over an entity's neighbours, each rotated by its relation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bigkge.kernels.reference.adagrad import Piece
from bigkge.kernels.reference.attention import attend
from bigkge.kernels.reference.gradients import gradients_of
from bigkge.kernels.reference.rotation import rotate


@dataclass(frozen=True)
class Context:
    """Some tails' neighbours, then some heads', as rows of the tables. A head's are rotated by the inverse."""

    entities: Tensor  # (rows, 3k)
    quaternions: Tensor  # (relations, 4k)
    rows: Tensor  # (2, count, neighbours)
    relation: Tensor  # (2, count, neighbours)
    present: Tensor  # (2, count, neighbours)


def attend_to_context(probe: Tensor, context: Context) -> Tensor:
    return _attended(probe, context.entities[context.rows], context.quaternions[context.relation], context.present)


def context_gradients(probe: Tensor, context: Context, grad: Tensor) -> tuple[Tensor, Piece, Piece]:
    inputs = probe, context.entities[context.rows], context.quaternions[context.relation], context.present
    probe_grad, points, quaternions, _ = gradients_of(_attended, inputs, grad)
    assert probe_grad is not None and points is not None and quaternions is not None
    rows, relation = context.rows.flatten(), context.relation.flatten()
    return probe_grad, (rows, points.flatten(0, 2)), (relation, quaternions.flatten(0, 2))


def _attended(probe: Tensor, points: Tensor, quaternions: Tensor, present: Tensor) -> Tensor:
    turned = [rotate(points[0], quaternions[0], 1.0), rotate(points[1], quaternions[1], -1.0)]
    return attend(probe, torch.stack(turned), present)
