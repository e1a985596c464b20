"""The two passes over a step's triples, before and after their queries meet the negatives.

`forward` gathers, transforms, scores the true answers and regularises. `backward` turns the gradients of all that into
those of the tables' rows. Their reference is autograd over the model itself. The tail's side comes first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from bigkge.kernels.dispatch import run_tuned
from bigkge.kernels.reference.adagrad import Piece
from bigkge.kernels.reference.losses import Offsets

# What a model's query is, and its relation tables:
#   bilinear     h∘r in complex numbers: the real parts, and the imaginary ones unless there are none
#   spectral     the same, but an entity's first number stands for two real ones, the frequencies 0 and dim / 2
#   translation  h + r, scored by L1
#   paired       ĥ∘rH, with the scale rT, scored by L1: the heads' vectors and the tails'
#   rotation     q h q⁻¹, scored by block-L2
Family = Literal["bilinear", "spectral", "translation", "paired", "rotation"]
BILINEAR: tuple[Family, ...] = ("bilinear", "spectral")
TAIL, HEAD = range(2)  # the sides
# N3 takes an entity's spectrum in units of √(2/d), but its two real frequencies are held in units of √(1/d).
REAL_MODULUS_FACTOR = 2**1.5


@dataclass(frozen=True)
class Triples:
    """A step's triples, as rows of the tables. Only the bilinear families have regularisers and pairs."""

    family: Family
    entities: Tensor  # (rows, dim)
    relations: Sequence[Tensor]  # (relations, width)
    answers: Tensor  # (2, triples)
    relation: Tensor  # (triples,)
    weights: Tensor  # (2, triples)
    reciprocal: int  # what the head's side adds to a relation; with 0 it inverts the relation instead
    n3: float = 0.0
    l2: float = 0.0
    with_pairs: bool = False


@dataclass(frozen=True)
class Queries:
    """What `forward` gives, or the gradients of that."""

    vectors: Tensor  # (2, triples, dim)
    scores: Tensor  # (2, triples) of the true answers
    scales: Tensor | None = None  # (2, triples, dim) for the candidates
    pairs: Tensor | None = None  # (2, triples, dim) `answer∘conj(anchor)`, which relation prediction scores
    penalties: Tensor | None = None  # (triples,) the weighted regulariser


@dataclass(frozen=True)
class RowGradients:
    """The gradients of a step's triples, as `adagrad_step` takes them."""

    entities: Piece
    relations: list[Piece]  # one for each table


@dataclass(frozen=True)
class Negatives:
    """What a softmax over a step's negatives needs."""

    rows: Tensor  # (2 × chunks, negatives)
    masked: Tensor | None  # (2 × triples, negatives); None leaves out only a triple's own answer
    offsets: Offsets | None
    temperature: float
    bf16: bool


@dataclass(frozen=True)
class StepGradients:
    """A step's loss, and its gradients as `adagrad_step` takes them."""

    loss: Tensor
    pieces: list[list[Piece]]  # for the entities, and then for each of the relations' tables


def bilinear_step(triples: Triples, negatives: Negatives, rooms: dict[Any, Any]) -> StepGradients | None:
    """Both passes and the softmax between them in one kernel, or None where there is none.

    It keeps its working memory in `rooms`, and so its gradients last only until the next call.
    """
    found = run_tuned("bilinear_step", "step", triples.entities, triples, negatives, rooms)
    return None if found is NotImplemented else found


def forward(triples: Triples) -> Queries | None:
    """None where there is no tuned kernel."""
    like, shape = triples.entities, (*triples.answers.shape, triples.entities.shape[1])
    queries = Queries(
        vectors=like.new_empty(shape),
        scores=like.new_empty(shape[:2]),
        scales=like.new_empty(shape) if triples.family == "paired" else None,
        pairs=like.new_empty(shape) if triples.with_pairs else None,
        penalties=like.new_empty(shape[1]) if triples.family in BILINEAR else None,
    )
    return None if run_tuned(_file(triples), "forward", like, triples, queries) is NotImplemented else queries


def backward(triples: Triples, grads: Queries) -> RowGradients | None:
    """None where there is no tuned kernel. `grads.pairs` may have the tail's side alone."""
    found = run_tuned(_file(triples), "backward", triples.entities, triples, grads)
    return None if found is NotImplemented else found


def _file(triples: Triples) -> str:
    return "bilinear" if triples.family in BILINEAR else "distance_triples"
