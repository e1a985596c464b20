"""The passes over the triples of TransE, PairRE and Rot3DE. On each side, a triple has an anchor and an answer.

Going back, the gradients by the two are carried from one side to the other, where they change places.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from bigkge.kernels.gpu.launch import WIDEST, over_rows, own_rows, row_sums
from bigkge.kernels.gpu.pairs import gaps, per_length
from bigkge.kernels.gpu.rotation import (
    load_points,
    load_quaternions,
    rotated,
    rotation_gradients,
    store_points,
    store_quaternions,
)
from bigkge.kernels.gpu.row_gradients import empty_gradients, inputs_of, side_ids
from bigkge.kernels.gpu.vectors import as_unit, unit_gradient
from bigkge.kernels.reference import vectors
from bigkge.kernels.triples import Queries, Triples

SHORTEST = tl.constexpr(vectors.SHORTEST)


def forward(entities: Tensor, triples: Triples, queries: Queries) -> Any:
    if entities.shape[1] > WIDEST:
        return NotImplemented
    return _run(l1, rotate, triples, queries.vectors, queries.scales, queries.scores)


def backward(entities: Tensor, triples: Triples, grads: Queries) -> Any:
    gradients, outputs = empty_gradients(triples)
    _run(l1_backward, rotate_backward, triples, grads.vectors, grads.scales, grads.scores, *outputs)
    return gradients


def _run(for_l1: Any, for_rotation: Any, triples: Triples, *more: Tensor | None) -> None:
    dim = triples.entities.shape[1]
    kernel, width = (for_rotation, dim // 3) if triples.family == "rotation" else (for_l1, dim)
    over_rows(kernel, len(triples.relation), width, *inputs_of(triples), *more)


@triton.jit
def _l1_parts(entities, first, second, answer, anchor, row, sign, k, width, inside):
    """The answers and anchors as they are scored; the queries; what the anchors were multiplied by, and the scales."""
    a, x = tl.load(entities + answer * width + k, inside, 0.0), tl.load(entities + anchor * width + k, inside, 0.0)
    r = tl.load(first + row * width + k, inside, 0.0)
    if second is None:
        own = tl.full(r.shape, 1.0, tl.float32)
        query, scale = x + sign * r, own
    else:
        a, x, s = as_unit(a, SHORTEST), as_unit(x, SHORTEST), tl.load(second + row * width + k, inside, 0.0)
        own, scale = tl.where(sign < 0, s, r), tl.where(sign < 0, r, s)
        query = x * own
    return a, x, query, own, scale


@triton.jit
def l1(
    entities,
    first,
    second,
    answers,
    relation,
    reciprocal,
    queries,
    scales,
    scores,
    count,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    i, k, exists, inside = own_rows(count, width, ROWS, COLUMNS)
    for side in tl.static_range(2):
        answer, anchor, row, sign = side_ids(answers, relation, reciprocal, i, count, exists, side)
        a, _x, query, _own, scale = _l1_parts(entities, first, second, answer, anchor, row, sign, k, width, inside)
        at = side * count + i
        tl.store(queries + at * width + k, query, inside)
        tl.store(scores + at, -row_sums(tl.abs(query - scale * a)), exists)
        if scales is not None:
            tl.store(scales + at * width + k, scale, inside)


@triton.jit
def l1_backward(
    entities,
    first,
    second,
    answers,
    relation,
    reciprocal,
    query_grads,
    scale_grads,
    score_grads,
    entity_grads,
    relation_rows,
    first_grads,
    second_grads,
    count,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    i, k, exists, inside = own_rows(count, width, ROWS, COLUMNS)
    da = tl.zeros((ROWS, COLUMNS), tl.float32)
    dx = da
    for side in tl.static_range(2):
        answer, anchor, row, sign = side_ids(answers, relation, reciprocal, i, count, exists, side)
        a, x, query, own, scale = _l1_parts(entities, first, second, answer, anchor, row, sign, k, width, inside)
        at = side * count + i
        g, gap = tl.load(score_grads + at, exists, 0.0), query - scale * a
        slope = tl.where(gap == 0, 0.0, tl.where(gap < 0, -g, g))
        query_grad = tl.load(query_grads + at * width + k, inside, 0.0) - slope
        da, dx = dx + query_grad * own, da + slope * scale
        tl.store(relation_rows + at, row, exists)
        if second is None:
            tl.store(first_grads + at * width + k, sign * query_grad, inside)
        else:
            own_grad, scale_grad = query_grad * x, tl.load(scale_grads + at * width + k, inside, 0.0) + slope * a
            tl.store(first_grads + at * width + k, tl.where(sign < 0, scale_grad, own_grad), inside)
            tl.store(second_grads + at * width + k, tl.where(sign < 0, own_grad, scale_grad), inside)
    for side in tl.static_range(2):
        if second is not None:
            stored = tl.load(entities + tl.load(answers + side * count + i, exists, 0) * width + k, inside, 0.0)
            da = unit_gradient(stored, SHORTEST, da)
        tl.store(entity_grads + (side * count + i) * width + k, da, inside)
        da = dx


@triton.jit
def rotate(
    entities,
    quaternions,
    no_second,
    answers,
    relation,
    reciprocal,
    queries,
    no_scales,
    scores,
    count,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    i, k, exists, inside = own_rows(count, width, ROWS, COLUMNS)
    for side in tl.static_range(2):
        answer, anchor, row, sign = side_ids(answers, relation, reciprocal, i, count, exists, side)
        x, y, z = load_points(entities, anchor, k, width, inside)
        w, a, b, c = load_quaternions(quaternions, row, k, width, inside, sign)
        x, y, z = rotated(x, y, z, w, a, b, c)
        store_points(queries, side * count + i, k, width, inside, x, y, z)
        x, y, z, length = gaps(x, y, z, entities, answer, k, width, inside)
        tl.store(scores + side * count + i, -row_sums(length), exists)


@triton.jit
def rotate_backward(
    entities,
    quaternions,
    no_second,
    answers,
    relation,
    reciprocal,
    query_grads,
    no_scale_grads,
    score_grads,
    entity_grads,
    relation_rows,
    quaternion_grads,
    no_second_grads,
    count,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    i, k, exists, inside = own_rows(count, width, ROWS, COLUMNS)
    answer_x = tl.zeros((ROWS, COLUMNS), tl.float32)
    answer_y, answer_z, anchor_x, anchor_y, anchor_z = answer_x, answer_x, answer_x, answer_x, answer_x
    for side in tl.static_range(2):
        answer, anchor, row, sign = side_ids(answers, relation, reciprocal, i, count, exists, side)
        at = side * count + i
        x, y, z = load_points(entities, anchor, k, width, inside)
        w, a, b, c = load_quaternions(quaternions, row, k, width, inside, sign)
        tx, ty, tz = rotated(x, y, z, w, a, b, c)
        tx, ty, tz, length = gaps(tx, ty, tz, entities, answer, k, width, inside)
        slope = per_length(tl.load(score_grads + at, exists, 0.0), length)
        tx, ty, tz = slope * tx, slope * ty, slope * tz
        gx, gy, gz = load_points(query_grads, at, k, width, inside)
        x, y, z, w, a, b, c = rotation_gradients(x, y, z, w, a, b, c, sign, gx - tx, gy - ty, gz - tz)
        answer_x, anchor_x = anchor_x + x, answer_x + tx
        answer_y, anchor_y = anchor_y + y, answer_y + ty
        answer_z, anchor_z = anchor_z + z, answer_z + tz
        tl.store(relation_rows + at, row, exists)
        store_quaternions(quaternion_grads, at, k, width, inside, w, a, b, c)
    store_points(entity_grads, i, k, width, inside, answer_x, answer_y, answer_z)
    store_points(entity_grads, count + i, k, width, inside, anchor_x, anchor_y, anchor_z)
