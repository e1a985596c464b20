"""Optimisers that touch only the rows which a step used, and can hold some of them fixed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from bigkge.kernels import adagrad_step
from bigkge.kernels.reference.adagrad import EPSILON, Piece


def as_matrix(state: Tensor) -> Tensor:
    """A view of entities' state in which each has a row, also where that is a single number."""
    return state.unsqueeze(1) if state.dim() == 1 else state


class RowOptimiser(ABC):
    """Updates rows of a table. Its state has one number for each row, or for each element, and starts at 0.

    The state also holds the frozen mask, so the mask is stored, moved and merged with it.
    """

    @abstractmethod
    def step(
        self, table: Tensor, state: Tensor, pieces: Sequence[Piece], rate: float, max_norm: float | None = None
    ) -> None:
        """Apply gradients in place, except where frozen. With `max_norm`, the rows used are kept in that ball."""

    @abstractmethod
    def step_divisor(self, state: Tensor) -> Tensor:
        """What a gradient is divided by in a step that ends in this state."""

    @abstractmethod
    def frozen(self, state: Tensor) -> Tensor:
        """The frozen mask."""

    @abstractmethod
    def with_frozen(self, state: Tensor, mask: Tensor | bool) -> Tensor:
        """A state that is frozen where `mask` says and free elsewhere, and has forgotten nothing."""


class Adagrad(RowOptimiser):
    """The state is a sum of squared gradients, `s`. Where frozen, it is stored as `-1 - s`."""

    def step(
        self, table: Tensor, state: Tensor, pieces: Sequence[Piece], rate: float, max_norm: float | None = None
    ) -> None:
        adagrad_step(table, state, pieces, rate, max_norm)

    def step_divisor(self, state: Tensor) -> Tensor:
        return state.abs().sqrt_().add_(EPSILON)

    def frozen(self, state: Tensor) -> Tensor:
        return state < 0

    def with_frozen(self, state: Tensor, mask: Tensor | bool) -> Tensor:
        free = torch.where(self.frozen(state), -1 - state, state)
        return torch.where(torch.as_tensor(mask, device=state.device), -1 - free, free)


OPTIMISER: RowOptimiser = Adagrad()  # of entities, relations and networks alike
