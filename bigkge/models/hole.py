"""HolE (Nickel et al., AAAI 2016)."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fft import irfft

from bigkge.models import kernels
from bigkge.models.base import Model, ModelSettings, Query, Side
from bigkge.models.baselines import BILINEAR_DEFAULTS
from bigkge.models.kernels import rfft
from bigkge.models.pbg_parts import DYNAMIC_OPERATORS, AbstractDynamicOperator
from bigkge.models.relations import Relations


def correlate(first: Tensor, second: Tensor) -> Tensor:
    """`(a ⋆ b)ₖ = Σᵢ aᵢ b₍ᵢ₊ₖ₎`."""
    return irfft(rfft(first).conj() * rfft(second), n=first.shape[-1])


def convolve(first: Tensor, second: Tensor) -> Tensor:
    return irfft(rfft(first) * rfft(second), n=first.shape[-1])


@DYNAMIC_OPERATORS.register_as("hole")
class HolEOperator(AbstractDynamicOperator):
    """`r ⋆ t`, whose dot product with `h` is the score."""

    def __init__(self, dim: int, num_operations: int) -> None:
        super().__init__(dim, num_operations)
        self.vectors = nn.Parameter(torch.eye(1, dim).repeat(num_operations, 1))

    def forward(self, embeddings: Tensor, operator_idxs: Tensor) -> Tensor:
        return correlate(self.vectors[operator_idxs], embeddings)

    def transposed(self, embeddings: Tensor, operator_idxs: Tensor) -> Tensor:
        """`conv(r, h)`, whose dot product with `t` is the same score."""
        return convolve(self.vectors[operator_idxs], embeddings)


class HolESettings(ModelSettings):
    reciprocal: bool = True
    unit_ball: bool = False


class HolE(Model):
    """`r · (h ⋆ t)`.

    This is ComplEx on the spectra `√(2/d)·rfft(entity)` and `rfft(r)`. N3 and the relations' starting values and
    learning rate are put in those units, so that the same settings suit both models.
    """

    Settings = HolESettings
    defaults: ClassVar[dict[str, Any]] = BILINEAR_DEFAULTS
    settings: HolESettings

    def __init__(self, settings: HolESettings, relations: Relations) -> None:
        super().__init__(settings, relations)
        self.operator = HolEOperator(self.dim, self.relations)
        self.unit = math.sqrt(2 / self.dim)
        self.initialise(self.operator.vectors).data.mul_(self.unit)

    def transform(self, anchor: Tensor, relation: Tensor, side: Side) -> Query:
        apply = self.operator.transposed if side == "tail" else self.operator
        return Query(apply(anchor, relation), side)

    def match_relations(self, heads: Tensor, tails: Tensor) -> Tensor:
        return self.comparator.all_pairs(correlate(heads, tails)[None], self.operator.vectors[None])[0]

    def rate_factor(self, parameter: str) -> float:
        return 1.0 if parameter == "entities" else self.unit

    def max_norm(self, parameter: str) -> float | None:
        return 1.0 if parameter == "entities" and self.settings.unit_ball else None

    def entity_size(self, entities: Tensor, power: int) -> Tensor:
        return self.unit**3 * _spectral_n3(entities) if power == 3 else super().entity_size(entities, power)

    def relation_size(self, relation: Tensor, power: int) -> Tensor:
        return _spectral_n3(self.operator.vectors[relation]) if power == 3 else super().relation_size(relation, power)


def _spectral_n3(vectors: Tensor) -> Tensor:
    return kernels.cubed_moduli(*torch.view_as_real(rfft(vectors)).unbind(-1))
