"""The losses, each of one positive score and its negatives."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

NAMES = ("adversarial", "softmax", "margin", "logistic", "bce")


@dataclass(frozen=True)
class LossFormula:
    """One of the losses in `NAMES`, with its settings."""

    name: str
    margin: float = 0.0
    temperature: float = 1.0
    smoothing: float = 0.0
    sigmoid: bool = False

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ValueError(f"there is no loss {self.name!r}; choose from {', '.join(NAMES)}")

    def formula(self, positive: Tensor, negative: Tensor, masked: Tensor) -> Tensor:
        """Each row's loss, from scores (n,) and (n, N)."""
        if self.name == "softmax":
            logits = (self.temperature * negative).masked_fill(masked, -torch.inf)
            return -torch.cat([self.temperature * positive[:, None], logits], 1).log_softmax(1)[:, 0]

        negative = negative.masked_fill(masked, 0)

        def total(terms: Tensor) -> Tensor:
            return terms.masked_fill(masked, 0).sum(1)

        def mean(terms: Tensor) -> Tensor:
            return total(terms) / (~masked).sum(1).clamp_min(1)

        if self.name == "margin":
            if self.sigmoid:
                positive, negative = positive.sigmoid(), negative.sigmoid()
            return mean((self.margin - positive[:, None] + negative).relu())

        p, n = positive + self.margin, negative + self.margin
        if self.name == "adversarial":
            logits = (self.temperature * negative.detach()).masked_fill(masked, torch.finfo(negative.dtype).min)
            return softplus(-p) + total(logits.softmax(1) * softplus(n))
        if self.name == "logistic":
            return softplus(-p) + mean(softplus(n))
        return softplus(-p) + self.smoothing * p + total(softplus(n) - self.smoothing / max(1, n.shape[1]) * n)


@dataclass(frozen=True)
class Offsets:
    """Constants that are added to the scores before a softmax: a log prior, and a correction for sampling."""

    positive: Tensor  # (...)
    negative: Tensor  # (runs, N); many rows share one, so nothing the size of the scores is made. It may hold -inf.
    run: Tensor  # (...) each positive's row of `negative`


def weighted_loss(
    loss: LossFormula, positive: Tensor, negative: Tensor, masked: Tensor, weight: Tensor, offsets: Offsets | None
) -> Tensor:
    if offsets:
        positive, negative = positive + offsets.positive.flatten(), negative + offsets.negative[offsets.run.flatten()]
    return (weight * loss.formula(positive, negative, masked)).sum()


@dataclass(frozen=True)
class LossGradients:
    """A weighted loss, with its gradients by each of its inputs."""

    total: Tensor
    weight: Tensor  # (n,) which is each row's loss
    positive: Tensor  # (n,)
    negative: Tensor  # (n, N)


def loss_gradients(
    loss: LossFormula, positive: Tensor, negative: Tensor, masked: Tensor, weight: Tensor, offsets: Offsets | None
) -> LossGradients:
    weight, positive, negative = leaves = [tensor.detach().requires_grad_() for tensor in (weight, positive, negative)]
    with torch.enable_grad():
        total = weighted_loss(loss, positive, negative, masked, weight, offsets)
    return LossGradients(total.detach(), *torch.autograd.grad(total, leaves))
