"""ParamE (Che et al., AAAI 2020): a relation is the weights of a network."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from bigkge.kernels import dot_scores, gated, linear
from bigkge.models.base import AS_BOOL, ModelSettings
from bigkge.models.pooled import Dropout, PooledModel, Shape
from bigkge.models.relations import Relations


class Gate:
    """A gated layer, `(1 − σ(W₀h)) ∘ tanh(W₁h)`."""

    def __init__(self, dim: int, hidden: int | None) -> None:
        self.width = hidden or 2 * dim
        self.shapes: list[Shape] = [(2 * self.width, dim)]

    def __call__(self, weights: Sequence[Tensor], anchors: Tensor) -> Tensor:
        return gated(dot_scores(anchors, weights[0]))


class MLP:
    """Three ReLU layers, each twice as wide as the one before: 200, 400 and 800 at d=200."""

    def __init__(self, dim: int, hidden: int | None) -> None:
        self.width = hidden or 4 * dim
        sizes = [dim, math.ceil(self.width / 4), math.ceil(self.width / 2), self.width]
        self.shapes: list[Shape] = [shape for into, out in pairwise(sizes) for shape in ((out, into), (1, out))]

    def __call__(self, weights: Sequence[Tensor], anchors: Tensor) -> Tensor:
        for weight, bias in zip(weights[::2], weights[1::2], strict=True):
            anchors = torch.relu(dot_scores(anchors, weight) + bias)
        return anchors


class CNN:
    """Two 3×3 convolutions with ReLU, on `h` reshaped into the most nearly square matrix."""

    def __init__(self, dim: int, hidden: int | None) -> None:
        rows = max(rows for rows in range(1, math.isqrt(dim) + 1) if dim % rows == 0)
        self.grid = rows, dim // rows
        self.padding = int(rows < 5)  # two unpadded convolutions take away four rows and four columns
        second = hidden or 64  # channels of each convolution
        first = math.ceil(second / 2)
        self.width = second * math.prod(size - 4 + 4 * self.padding for size in self.grid)
        self.shapes: list[Shape] = [(first, 9), (1, first), (second, 9 * first), (1, second)]

    def __call__(self, weights: Sequence[Tensor], anchors: Tensor) -> Tensor:
        chunks, triples, _ = anchors.shape
        image = anchors.transpose(0, 1).reshape(triples, chunks, *self.grid)  # a chunk is a group of channels
        for weight, bias in zip(weights[::2], weights[1::2], strict=True):
            filters = weight.reshape(bias.numel(), -1, 3, 3)
            image = functional.conv2d(image, filters, bias.flatten(), padding=self.padding, groups=chunks).relu()
        return image.reshape(triples, chunks, -1).transpose(0, 1)


NETWORKS: dict[str, type[Gate | MLP | CNN]] = {"gate": Gate, "mlp": MLP, "cnn": CNN}


class ParamESettings(ModelSettings):
    dim: int = Field(200, ge=1, le=4096)
    reciprocal: Annotated[Literal[True], AS_BOOL] = True
    network: Literal["gate", "mlp", "cnn"] = "gate"
    hidden: int | None = Field(None, ge=1, le=1 << 14)
    input_dropout: float = Field(0.1, ge=0, lt=1)
    dropout: float = Field(0.3, ge=0, lt=1)


class ParamE(PooledModel):
    """`(W f_r(h) + b) · t`. Heads are predicted by the network of the relation's reciprocal."""

    Settings = ParamESettings
    defaults: ClassVar[dict[str, Any]] = {
        "loss": "bce",
        "smoothing": 0.1,
        "margin": -6.0,  # scores start near 0, and nearly every candidate is false
        "rate": 0.4,
        "negatives": 512,
        "chunk_size": 128,
    }
    search_ranges: ClassVar[dict[str, tuple[float, float]]] = {"dropout": (0.0, 0.5), "input_dropout": (0.0, 0.5)}
    settings: ParamESettings

    def __init__(self, settings: ParamESettings, relations: Relations) -> None:
        super().__init__(settings, relations)
        self.network = NETWORKS[settings.network](self.dim, settings.hidden)
        self.projection = nn.Linear(self.network.width, self.dim)

    @classmethod
    def defaults_for(cls, settings: Any) -> dict[str, Any]:
        return cls.defaults | {"relation_rate": 0.005 if settings.network == "gate" else 0.001}

    @classmethod
    def shared_parameters(cls, settings: Any) -> int:
        return int(NETWORKS[settings.network](settings.dim, settings.hidden).width * settings.dim)

    @classmethod
    def prior_defaults_for(cls, settings: Any) -> dict[str, Any] | None:
        return {key: cls.defaults_for(settings)[key] for key in ("rate", "relation_rate")}

    def default_scale(self) -> float:
        return 0.6

    def new_weights(self, generator: torch.Generator) -> list[Tensor]:
        return [
            torch.zeros(shape) if shape[0] == 1 else torch.randn(shape, generator=generator) * math.sqrt(2 / shape[1])
            for shape in self.network.shapes
        ]

    def hidden(self, weights: Sequence[Tensor], anchors: Tensor, dropout: Dropout | None = None) -> Tensor:
        if dropout is None:
            return self.network(weights, anchors)
        return dropout(self.network(weights, dropout(anchors, self.settings.input_dropout)), self.settings.dropout)

    def project(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.projection.weight) + self.projection.bias
