"""The loss of queries against their chunks' negatives, with all its gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bigkge.kernels.dispatch import run
from bigkge.kernels.reference.losses import LossFormula, Offsets, loss_gradients


@dataclass(frozen=True)
class Targets:
    """What a loss needs of each query, besides its negatives' scores."""

    loss: LossFormula
    scores: Tensor  # (rows,) of the true answers
    masked: Tensor  # (rows, negatives)
    weight: Tensor  # (rows,)
    offsets: Offsets | None


@dataclass(frozen=True)
class Contrast:
    """A weighted loss, and its gradients."""

    loss: Tensor
    score_grads: Tensor  # (rows,) by the true answers' scores
    input_grads: Sequence[Tensor]


def contrast(match: Callable[..., Tensor], inputs: Sequence[Tensor], targets: Targets) -> Contrast:
    """For negatives' scores `match(*inputs)`, of shape (chunks, triples, negatives)."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        scores = match(*leaves)
    negative = scores.detach().flatten(0, 1)
    found = run(loss_gradients, targets.loss, targets.scores, negative, targets.masked, targets.weight, targets.offsets)
    return Contrast(found.total, found.positive, torch.autograd.grad(scores, leaves, found.negative.view_as(scores)))
