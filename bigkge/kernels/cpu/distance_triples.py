"""The passes over the triples of TransE, PairRE and Rot3DE. On each side, a triple has an anchor and an answer."""

import math

from torch import Tensor

from bigkge.kernels.cpu.launch import Array, Kernel, subroutine, task_rows
from bigkge.kernels.cpu.products import fetch_row
from bigkge.kernels.cpu.rotation import (
    add_quaternion,
    add_scaled,
    dot3,
    load3,
    load_quaternion,
    rotated,
    rotation_gradients,
    store3,
)
from bigkge.kernels.cpu.row_gradients import TASK, add_to, run_backward
from bigkge.kernels.cpu.tile_memory import load, store
from bigkge.kernels.cpu.tiles import LANES, SIGN_SCALE, TINY, Tile, fma, scaled_sign, sum_of, twice_rsqrt, zeros
from bigkge.kernels.cpu.vectors import row_dot
from bigkge.kernels.reference.vectors import SHORTEST
from bigkge.kernels.triples import HEAD, TAIL, Queries, RowGradients, Triples

AHEAD = 2  # triples whose entities are fetched before their turn


def forward(entities: Tensor, triples: Triples, queries: Queries) -> None:
    count, ids = len(triples.relation), (triples.reciprocal, triples.answers, triples.relation, entities)
    if triples.family == "rotation":
        tables = _planes(entities, 3), _planes(triples.relations[0], 4), _planes(queries.vectors, 3)
        _rotate.over_rows(count, 4 * entities.shape[1], *ids, *tables, queries.scores)
    else:
        outputs = queries.vectors, queries.scales, queries.scores
        _l1.over_rows(count, 4 * entities.shape[1], *ids, *_one_or_two(triples), *outputs)


def backward(entities: Tensor, triples: Triples, grads: Queries) -> RowGradients:
    ids = triples.reciprocal, triples.answers, triples.relation, entities
    if triples.family == "rotation":
        tables = _planes(entities, 3), _planes(triples.relations[0], 4), _planes(grads.vectors, 3)
        return run_backward(_rotate_backward, triples, (3, 4), *ids, *tables, grads.scores)
    planes, upstream = (1, len(triples.relations)), (grads.vectors, grads.scales, grads.scores)
    return run_backward(_l1_backward, triples, planes, *ids, *_one_or_two(triples), *upstream)


def _planes(vectors: Tensor, count: int) -> Tensor:
    return vectors.view(*vectors.shape[:-1], count, -1)


def _one_or_two(triples: Triples) -> tuple[Tensor, Tensor | None]:
    """TransE's translations and None, or PairRE's vectors for heads and for tails."""
    return triples.relations[0], triples.relations[1] if len(triples.relations) > 1 else None


@subroutine
def _fetch(table: Array, answers: Array, i: int) -> None:
    for side in range(2):
        fetch_row(table, answers[side, min(i + AHEAD, answers.shape[1] - 1)])


@subroutine
def _inverse_length(table: Array, row: int, second: Array) -> float:
    """What makes an entity's vector one of unit length, for PairRE."""
    return 1.0 if second is None else 1.0 / max(math.sqrt(row_dot(table, row, table, row)), SHORTEST)


@subroutine
def _l1_query(first: Array, second: Array, row: int, k: int, inverts: bool, anchor: Tile) -> tuple[Tile, Tile, Tile]:
    """A query, what its anchor was multiplied by, and what its candidates are."""
    if second is None:
        one = zeros(1, 1) + 1.0
        return fma(load(first, (row, k)), -1.0 if inverts else 1.0, anchor), one, one
    own, scale = load(first, (row, k)), load(second, (row, k))
    if inverts:
        own, scale = scale, own
    return anchor * own, own, scale


@Kernel
def _l1(
    task: int,
    thread: int,
    step: int,
    reciprocal: int,
    answers: Array,
    relation: Array,
    table: Array,
    first: Array,
    second: Array,
    queries: Array,
    scales: Array,
    scores: Array,
) -> None:
    for i in task_rows(task, step, answers.shape[1]):
        _fetch(table, answers, i)
        units = _inverse_length(table, answers[TAIL, i], second), _inverse_length(table, answers[HEAD, i], second)
        for side in range(2):
            row, inverts, score = relation[i] + side * reciprocal, side == HEAD and not reciprocal, zeros(1, 1)
            for k in range(0, table.shape[1], LANES):
                anchor = load(table, (answers[1 - side, i], k)) * units[1 - side]
                query, _, scale = _l1_query(first, second, row, k, inverts, anchor)
                score -= abs(fma(-scale, load(table, (answers[side, i], k)) * units[side], query))
                store(queries, (side, i, k), query)
                if scales is not None:
                    store(scales, (side, i, k), scale)
            scores[side, i] = sum_of(score)


@Kernel
def _l1_backward(
    task: int,
    thread: int,
    reciprocal: int,
    answers: Array,
    relation: Array,
    table: Array,
    first: Array,
    second: Array,
    query_grads: Array,
    scale_grads: Array,
    score_grads: Array,
    slots: Array,
    entity_grads: Array,
    relation_grads: Array,
) -> None:
    for i in task_rows(task, TASK, answers.shape[1]):
        _fetch(table, answers, i)
        units = _inverse_length(table, answers[TAIL, i], second), _inverse_length(table, answers[HEAD, i], second)
        for side in range(2):
            row, inverts = relation[i] + side * reciprocal, side == HEAD and not reciprocal
            for k in range(0, table.shape[1], LANES):
                anchor = load(table, (answers[1 - side, i], k)) * units[1 - side]
                answer = load(table, (answers[side, i], k)) * units[side]
                query, own, scale = _l1_query(first, second, row, k, inverts, anchor)
                slope = scaled_sign(fma(-scale, answer, query) + 0.0) * (score_grads[side, i] / SIGN_SCALE)
                query_grad = load(query_grads, (side, i, k)) - slope
                if side == TAIL:
                    store(entity_grads, (TAIL, i, 0, k), slope * scale)
                    store(entity_grads, (HEAD, i, 0, k), query_grad * own)
                else:
                    add_to(entity_grads, (HEAD, i, 0, k), slope * scale)
                    add_to(entity_grads, (TAIL, i, 0, k), query_grad * own)
                if scale_grads is None:
                    add_to(relation_grads, (side, slots[i], 0, k), -query_grad if inverts else query_grad)
                else:
                    scale_grad = fma(slope, answer, load(scale_grads, (side, i, k)))
                    add_to(relation_grads, (side, slots[i], int(inverts), k), query_grad * anchor)
                    add_to(relation_grads, (side, slots[i], 1 - int(inverts), k), scale_grad)
        for side in range(0 if second is None else 2):  # only a change of direction counts
            grads, unit = entity_grads[side, :, 0], units[side]
            along = 0.0 if unit * SHORTEST >= 1 else row_dot(table, answers[side, i], grads, i) * unit * unit
            for k in range(0, table.shape[1], LANES):
                store(grads, (i, k), fma(load(table, (answers[side, i], k)), -along, load(grads, (i, k))) * unit)


@Kernel
def _rotate(
    task: int,
    thread: int,
    step: int,
    reciprocal: int,
    answers: Array,
    relation: Array,
    table: Array,
    points: Array,  # the table, by axis
    quaternions: Array,
    queries: Array,
    scores: Array,
) -> None:
    for i in task_rows(task, step, answers.shape[1]):
        _fetch(table, answers, i)
        for side in range(2):
            row, sign = relation[i] + side * reciprocal, -1.0 if side == HEAD and not reciprocal else 1.0
            score = zeros(1, 1)
            for k in range(0, points.shape[2], LANES):
                query = rotated(load3(points, answers[1 - side, i], 0, k), load_quaternion(quaternions, row, k, sign))
                store3(queries[side], i, 0, k, query)
                gap = add_scaled(-1.0, load3(points, answers[side, i], 0, k), query)
                square = dot3(gap, gap)
                score = fma(square, twice_rsqrt(square + TINY), score)
            scores[side, i] = -0.5 * sum_of(score)


@Kernel
def _rotate_backward(
    task: int,
    thread: int,
    reciprocal: int,
    answers: Array,
    relation: Array,
    table: Array,
    points: Array,
    quaternions: Array,
    query_grads: Array,
    score_grads: Array,
    slots: Array,
    entity_grads: Array,
    relation_grads: Array,
) -> None:
    for i in task_rows(task, TASK, answers.shape[1]):
        _fetch(table, answers, i)
        for side in range(2):
            row, sign = relation[i] + side * reciprocal, -1.0 if side == HEAD and not reciprocal else 1.0
            for k in range(0, points.shape[2], LANES):
                anchor, q = load3(points, answers[1 - side, i], 0, k), load_quaternion(quaternions, row, k, sign)
                gap = add_scaled(-1.0, load3(points, answers[side, i], 0, k), rotated(anchor, q))
                slope = twice_rsqrt(dot3(gap, gap) + TINY) * (0.5 * score_grads[side, i])
                query_grad = add_scaled(-slope, gap, load3(query_grads[side], i, 0, k))
                anchor_grad, q_grad = rotation_gradients(anchor, q, sign, query_grad)
                answer_grad = slope * gap[0], slope * gap[1], slope * gap[2]
                if side == HEAD:
                    anchor_grad = add_scaled(1.0, anchor_grad, load3(entity_grads[TAIL], i, 0, k))
                    answer_grad = add_scaled(1.0, answer_grad, load3(entity_grads[HEAD], i, 0, k))
                store3(entity_grads[1 - side], i, 0, k, anchor_grad)
                store3(entity_grads[side], i, 0, k, answer_grad)
                add_quaternion(relation_grads[side], slots[i], k, q_grad)
