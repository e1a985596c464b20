"""The passes over the triples of ComplEx, DistMult and HolE.

DistMult is ComplEx without imaginary parts. HolE is ComplEx on the spectrum, where the first lane of all holds two real
numbers and not a complex one. The relations' weights for the second of those are `last`, which is None otherwise.
"""

from torch import Tensor

from bigkge.kernels.cpu.launch import Array, Kernel, subroutine, task_rows
from bigkge.kernels.cpu.row_gradients import TASK, add_to, run_backward
from bigkge.kernels.cpu.tile_memory import load, prefetch, store
from bigkge.kernels.cpu.tiles import LANES, TINY, Tile, fma, lane_numbers, sum_of, twice_rsqrt, where, zeros
from bigkge.kernels.triples import HEAD, REAL_MODULUS_FACTOR, TAIL, Queries, RowGradients, Triples

Complex = tuple[Tile, Tile]
AHEAD = 4  # triples whose entities are fetched before their turn


def forward(entities: Tensor, triples: Triples, queries: Queries) -> None:
    count, planes = len(triples.relation), len(triples.relations)
    vectors, pairs = _by_plane(queries.vectors, planes), _by_plane(queries.pairs, planes)
    _forward.over_rows(
        count, 4 * entities.shape[1], *_inputs(triples), vectors, pairs, queries.scores, queries.penalties
    )


def backward(entities: Tensor, triples: Triples, grads: Queries) -> RowGradients:
    planes = len(triples.relations)
    upstream = grads.scores, _by_plane(grads.vectors, planes), _by_plane(grads.pairs, planes)
    return run_backward(_backward, triples, (planes, planes), *_inputs(triples), *upstream)


def _by_plane(vectors: Tensor | None, planes: int) -> Tensor | None:
    return None if vectors is None else vectors.view(*vectors.shape[:-1], planes, -1)


def _inputs(triples: Triples) -> tuple[Tensor | float | None, ...]:
    real, imag, last = triples.relations[0], None, None
    if len(triples.relations) == 2:
        imag = triples.relations[1]
    if triples.family == "spectral" and imag is not None:
        real, imag, last = real[:, :-1], imag[:, :-1], real[:, -1]
    table, ids = _by_plane(triples.entities, len(triples.relations)), (triples.answers, triples.relation)
    return triples.reciprocal, float(triples.n3), float(triples.l2), table, real, imag, last, *ids, triples.weights


@subroutine
def _unless_real(k: int, last: Array, if_complex: Complex, if_real: Complex) -> Complex:
    if last is None or k:
        return if_complex
    is_real = lane_numbers() < 1.0
    return where(is_real, if_real[0], if_complex[0]), where(is_real, if_real[1], if_complex[1])


@subroutine
def _entity(table: Array, row: int, k: int, imag: Array) -> Complex:
    return load(table, (row, 0, k)), zeros(1, 1) if imag is None else load(table, (row, 1, k))


@subroutine
def _relation(real: Array, imag: Array, last: Array, row: int, k: int, sign: float) -> Complex:
    x = load(real, (row, k)), zeros(1, 1) if imag is None else sign * load(imag, (row, k))
    return x if last is None else _unless_real(k, last, x, (x[0], zeros(1, 1) + last[row]))


@subroutine
def _get(vectors: Array, side: int, i: int, k: int, imag: Array) -> Complex:
    return load(vectors, (side, i, 0, k)), zeros(1, 1) if imag is None else load(vectors, (side, i, 1, k))


@subroutine
def _put(vectors: Array, side: int, i: int, k: int, imag: Array, x: Complex) -> None:
    store(vectors, (side, i, 0, k), x[0])
    if imag is not None:
        store(vectors, (side, i, 1, k), x[1])


@subroutine
def _add_relation(sums: Array, side: int, slot: int, k: int, imag: Array, last: Array, sign: float, x: Complex) -> None:
    """The reverse of `_relation`, for a gradient."""
    add_to(sums, (side, slot, 0, k), x[0])
    if imag is not None:
        add_to(sums, (side, slot, 1, k), sign * _unless_real(k, last, x, (x[0], zeros(1, 1)))[1])
    if last is not None and k == 0:
        sums[side, slot, 0, sums.shape[3] - 1] += sum_of(where(lane_numbers() < 1.0, x[1], 0.0))


@subroutine
def _times(x: Complex, y: Complex, k: int, last: Array) -> Complex:
    reals = x[0] * y[0], x[1] * y[1]
    return _unless_real(k, last, (reals[0] - reals[1], x[0] * y[1] + x[1] * y[0]), reals)


@subroutine
def _times_conjugate(x: Complex, y: Complex, k: int, last: Array) -> Complex:
    """`x · ȳ`."""
    reals = x[0] * y[0], x[1] * y[1]
    return _unless_real(k, last, (reals[0] + reals[1], x[1] * y[0] - x[0] * y[1]), reals)


@subroutine
def _plus(x: Complex, factor: Tile, y: Complex) -> Complex:
    """`x + factor · y`, for a real factor."""
    return fma(y[0], factor, x[0]), fma(y[1], factor, x[1])


@subroutine
def _dot(x: Complex, y: Complex) -> Tile:
    return fma(x[0], y[0], x[1] * y[1])


@subroutine
def _moduli(x: Complex, k: int, last: Array, real_factor: float) -> Complex:
    """For each of the two parts, the modulus of the number that it belongs to."""
    square = _dot(x, x)
    modulus = square * twice_rsqrt(square + TINY) * 0.5  # several times as quick as a square root
    return _unless_real(k, last, (modulus, modulus), (abs(x[0]) * real_factor, abs(x[1]) * real_factor))


@subroutine
def _penalty(x: Complex, moduli: Complex, n3: float, l2: float) -> Tile:
    return _dot(x, (x[0] * fma(moduli[0], n3, l2), x[1] * fma(moduli[1], n3, l2)))


@subroutine
def _penalised(gradient: Complex, x: Complex, moduli: Complex, n3: float, l2: float) -> Complex:
    """A gradient plus that of `_penalty`."""
    slopes = fma(moduli[0], 3.0 * n3, 2.0 * l2), fma(moduli[1], 3.0 * n3, 2.0 * l2)
    return fma(x[0], slopes[0], gradient[0]), fma(x[1], slopes[1], gradient[1])


@Kernel
def _forward(
    task: int,
    thread: int,
    step: int,
    reciprocal: int,
    n3: float,
    l2: float,
    table: Array,
    real: Array,
    imag: Array,
    last: Array,
    answers: Array,
    relation: Array,
    weights: Array,
    queries: Array,
    pairs: Array,
    scores: Array,
    penalties: Array,
) -> None:
    for i in task_rows(task, step, answers.shape[1]):
        coming, penalty = min(i + AHEAD, answers.shape[1] - 1), zeros(1, 1)
        for side in range(2):
            row, sign = relation[i] + side * reciprocal, 1.0 if reciprocal or side == TAIL else -1.0
            score = zeros(1, 1)
            for k in range(0, real.shape[1], LANES):
                for plane in range(table.shape[1]):
                    prefetch(table, (answers[side, coming], plane, k))
                answer, anchor = (
                    _entity(table, answers[side, i], k, imag),
                    _entity(table, answers[1 - side, i], k, imag),
                )
                r = _relation(real, imag, last, row, k, sign)
                query = _times(anchor, r, k, last)
                _put(queries, side, i, k, imag, query)
                score += _dot(query, answer)
                penalty += _penalty(answer, _moduli(answer, k, last, REAL_MODULUS_FACTOR), n3, l2)
                penalty += 0.5 * _penalty(r, _moduli(r, k, last, 1.0), n3, l2)
                if pairs is not None:
                    _put(pairs, side, i, k, imag, _times_conjugate(answer, anchor, k, last))
            scores[side, i] = sum_of(score)
        penalties[i] = sum_of(penalty) * (weights[TAIL, i] + weights[HEAD, i])


@Kernel
def _backward(
    task: int,
    thread: int,
    reciprocal: int,
    n3: float,
    l2: float,
    table: Array,
    real: Array,
    imag: Array,
    last: Array,
    answers: Array,
    relation: Array,
    weights: Array,
    score_grads: Array,
    query_grads: Array,
    pair_grads: Array,
    slots: Array,
    entity_grads: Array,
    relation_grads: Array,
) -> None:
    sign = 1.0 if reciprocal else -1.0
    for i in task_rows(task, TASK, answers.shape[1]):
        coming, weight = min(i + AHEAD, answers.shape[1] - 1), weights[TAIL, i] + weights[HEAD, i]
        cubic, square = n3 * weight, l2 * weight
        tail_slope, head_slope = zeros(1, 1) + score_grads[TAIL, i], zeros(1, 1) + score_grads[HEAD, i]
        for k in range(0, real.shape[1], LANES):
            for plane in range(table.shape[1]):
                prefetch(table, (answers[TAIL, coming], plane, k))
                prefetch(table, (answers[HEAD, coming], plane, k))
            t, h = _entity(table, answers[TAIL, i], k, imag), _entity(table, answers[HEAD, i], k, imag)
            r = _relation(real, imag, last, relation[i], k, 1.0)
            inverse = _relation(real, imag, last, relation[i] + reciprocal, k, sign)
            for_tail = _plus(_get(query_grads, TAIL, i, k, imag), tail_slope, t)
            for_head = _plus(_get(query_grads, HEAD, i, k, imag), head_slope, h)
            t_grad = _plus(_times_conjugate(for_head, inverse, k, last), tail_slope, _times(h, r, k, last))
            h_grad = _plus(_times_conjugate(for_tail, r, k, last), head_slope, _times(t, inverse, k, last))
            if pair_grads is not None:
                pair = _get(pair_grads, TAIL, i, k, imag)
                if pair_grads.shape[0] > 1:  # the head's pair is the conjugate of the tail's
                    other = _get(pair_grads, HEAD, i, k, imag)
                    other = _unless_real(k, last, (other[0], -other[1]), other)
                    pair = pair[0] + other[0], pair[1] + other[1]
                one = zeros(1, 1) + 1.0
                t_grad = _plus(t_grad, one, _times(pair, h, k, last))
                h_grad = _plus(h_grad, one, _times_conjugate(t, pair, k, last))
            t_grad = _penalised(t_grad, t, _moduli(t, k, last, REAL_MODULUS_FACTOR), cubic, square)
            h_grad = _penalised(h_grad, h, _moduli(h, k, last, REAL_MODULUS_FACTOR), cubic, square)
            _put(entity_grads, TAIL, i, k, imag, t_grad)
            _put(entity_grads, HEAD, i, k, imag, h_grad)
            r_grad, inverse_grad = _times_conjugate(for_tail, h, k, last), _times_conjugate(for_head, t, k, last)
            r_grad = _penalised(r_grad, r, _moduli(r, k, last, 1.0), cubic / 2, square / 2)
            inverse_grad = _penalised(inverse_grad, inverse, _moduli(inverse, k, last, 1.0), cubic / 2, square / 2)
            _add_relation(relation_grads, TAIL, slots[i], k, imag, last, 1.0, r_grad)
            _add_relation(relation_grads, HEAD, slots[i], k, imag, last, sign, inverse_grad)
