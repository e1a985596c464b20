"""Where a backward pass over triples puts its gradients: a row for each triple and side."""

import triton
import triton.language as tl
from torch import Tensor

from bigkge.kernels.triples import RowGradients, Triples


def empty_gradients(triples: Triples) -> tuple[RowGradients, list[Tensor | None]]:
    """The gradients to fill, and the same as a kernel's arguments: entities', relations' rows, and two tables'."""
    count, like = triples.answers.numel(), triples.entities
    entities, rows = like.new_empty((count, like.shape[1])), triples.relation.new_empty(count)
    tables = [like.new_empty((count, table.shape[1])) for table in triples.relations]
    gradients = RowGradients((triples.answers.view(-1), entities), [(rows, table) for table in tables])
    return gradients, [entities, rows, *tables, None][:4]


def inputs_of(triples: Triples) -> list[Tensor | int | None]:
    """A kernel's first arguments: the entities, two tables of relations, the ids, and the reciprocals' offset."""
    return [triples.entities, *[*triples.relations, None][:2], triples.answers, triples.relation, triples.reciprocal]


@triton.jit
def side_ids(answers, relation, reciprocal, i, count, exists, SIDE: tl.constexpr):
    """On one side, the rows of the triples' answers, anchors and relations; and -1 if those are inverted, else 1."""
    answer, anchor = (
        tl.load(answers + SIDE * count + i, exists, 0),
        tl.load(answers + (1 - SIDE) * count + i, exists, 0),
    )
    own = tl.load(relation + i, exists, 0)
    row = own + SIDE * reciprocal
    return answer, anchor, row, tl.where(row == own, 1.0 - 2.0 * SIDE, 1.0)
