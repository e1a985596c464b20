"""All-pairs L1 and block-L2 scores on the CPU.

Forward, lanes run along the candidates, so every cell adds up its terms in the same order. Backward, lanes run along
the dimensions and threads split those, so no two threads add to the same gradient.
"""

from torch import Tensor
from torch.nn.functional import pad

from bigkge.models.kernels.launch import Array, Kernel, scratch, subroutine
from bigkge.models.kernels.tile_memory import (
    load,
    load_packed,
    load_tile,
    pack_transposed,
    spread,
    store,
    store_packed,
)
from bigkge.models.kernels.tiles import (
    LANES,
    add_products,
    as_column,
    as_row,
    fma,
    sqrt,
    twice_rsqrt,
    twice_sign,
    zeros,
)

ROWS, VECTORS = 2, 4  # the forward tile: queries by vectors of candidates
BACK_ROWS = 3  # queries whose gradients the backward pass keeps in registers
PANEL = VECTORS * LANES
DEPTH = 128  # dimensions in a panel of candidates, which stays in the L1 cache
QUERIES = 256  # in one forward task
CANDIDATES = 256  # whose gradients stay in the L1 cache
LINE = 16  # dimensions in one backward task: a cache line
TINY = 1e-30  # keeps the inverse of a zero distance finite, so that its gradient is zero


def l1_forward(query: Tensor, candidates: Tensor, scale: Tensor | None) -> Tensor:
    scores, tasks, work = _plan_forward(query, candidates)
    _l1_forward(tasks, work, query, candidates, scale, scores, scratch(DEPTH, PANEL))
    return scores


def l1_backward(
    query: Tensor, candidates: Tensor, scale: Tensor | None, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    chunks, queries, dim = query.shape
    if (
        scale is None and queries % BACK_ROWS
    ):  # rows past the last need a zero gradient, or a zero scale, to add nothing
        padding = (0, 0, 0, -queries % BACK_ROWS)
        query_grad, candidates_grad, _ = l1_backward(pad(query, padding), candidates, None, pad(grad, padding))
        return query_grad[:, :queries], candidates_grad, None
    grads = query.new_empty(query.shape), query.new_empty(candidates.shape)
    scale_grad = None if scale is None else query.new_empty(query.shape)
    packed = scratch(CANDIDATES * 2 * LANES)
    _l1_backward(
        chunks * -(-dim // LINE), grad.numel() * dim, query, candidates, scale, grad, *grads, scale_grad, packed
    )
    return *grads, scale_grad


def block_l2_forward(query: Tensor, candidates: Tensor) -> Tensor:
    scores, tasks, work = _plan_forward(query, candidates)
    _block_l2_forward(tasks, work, query, candidates, scores, scratch(3, DEPTH, PANEL).flatten(0, 1))
    return scores


def block_l2_backward(query: Tensor, candidates: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    chunks, _, dim = query.shape
    grads = query.new_empty(query.shape), query.new_empty(candidates.shape)
    planes = [tensor.unflatten(2, (3, dim // 3)) for tensor in (query, candidates, *grads)]
    tasks = chunks * -(-dim // (3 * LINE))
    _block_l2_backward(tasks, grad.numel() * dim, grad, *planes, scratch(CANDIDATES // 2 * 6 * LANES))
    return grads


def _plan_forward(query: Tensor, candidates: Tensor) -> tuple[Tensor, int, int]:
    chunks, queries, dim = query.shape
    scores = query.new_empty((chunks, queries, candidates.shape[1]))
    return scores, chunks * -(-queries // QUERIES) * -(-candidates.shape[1] // PANEL), scores.numel() * dim


@subroutine
def _forward_task(task: int, scores: Array) -> tuple[int, int, int, int]:
    """The chunk, the first query and the one past the last, and the first candidate."""
    panels, blocks = -(-scores.shape[2] // PANEL), -(-scores.shape[1] // QUERIES)
    first = task // panels % blocks * QUERIES
    return task // panels // blocks, first, min(first + QUERIES, scores.shape[1]), task % panels * PANEL


@Kernel
def _l1_forward(
    task: int, worker: int, query: Array, candidates: Array, scale: Array, scores: Array, panel: Array
) -> None:
    chunk, first, stop, j = _forward_task(task, scores)
    for start in range(0, query.shape[2], DEPTH):
        depth = min(DEPTH, query.shape[2] - start)
        pack_transposed(candidates, chunk, j, start, depth, panel, worker)
        for i in range(first, stop, ROWS):
            total = zeros(ROWS, VECTORS)
            for k in range(depth):
                q = spread(query, (chunk, i, start + k), ROWS)
                c = load_packed(panel, (worker, k, 0), VECTORS)
                if scale is None:
                    total -= abs(q - c)
                else:
                    total -= abs(fma(-spread(scale, (chunk, i, start + k), ROWS), c, q))
            if start:
                total += load_tile(scores, (chunk, i, j), ROWS, VECTORS)
            store(scores, (chunk, i, j), total)


@Kernel
def _l1_backward(
    task: int,
    worker: int,
    query: Array,
    candidates: Array,
    scale: Array,
    grad: Array,
    query_grad: Array,
    candidates_grad: Array,
    scale_grad: Array,
    packed: Array,
) -> None:
    queries, dim = query.shape[1], query.shape[2]
    lines = -(-dim // LINE)
    chunk, line = task // lines, task % lines * LINE
    for k in range(line, min(line + LINE, dim), LANES):
        for first in range(0, candidates.shape[1], CANDIDATES):
            count = min(CANDIDATES, candidates.shape[1] - first)
            for j in range(count):  # each candidate, followed by its gradient
                store_packed(packed, (worker, 2 * j * LANES), load(candidates, (chunk, first + j, k)))
                store_packed(packed, (worker, (2 * j + 1) * LANES), zeros(1, 1))
            for i in range(0, queries, BACK_ROWS):
                q = load_tile(query, (chunk, i, k), BACK_ROWS, 1) + 0.0  # no -0.0 can come of this, less anything
                dq = zeros(BACK_ROWS, 1)
                ds = zeros(BACK_ROWS, 1)
                if scale is not None:
                    s = load_tile(scale, (chunk, i, k), BACK_ROWS, 1)
                for j in range(count):
                    c = load_packed(packed, (worker, 2 * j * LANES), 1)
                    dc = load_packed(packed, (worker, (2 * j + 1) * LANES), 1)
                    g = spread(grad, (chunk, i, first + j), BACK_ROWS)
                    if scale is None:
                        sign = twice_sign(q - c)
                        dq = fma(g, sign, dq)
                        dc = add_products(dc, g, sign)
                    else:
                        pull = g * twice_sign(fma(-s, c, q))
                        dq += pull
                        ds = fma(pull, c, ds)
                        dc = add_products(dc, pull, s)
                    store_packed(packed, (worker, (2 * j + 1) * LANES), dc)
                dq *= -0.5
                store(
                    query_grad, (chunk, i, k), dq + load_tile(query_grad, (chunk, i, k), BACK_ROWS, 1) if first else dq
                )
                if scale is not None:
                    ds *= 0.5
                    if first:
                        ds += load_tile(scale_grad, (chunk, i, k), BACK_ROWS, 1)
                    store(scale_grad, (chunk, i, k), ds)
            for j in range(count):
                dc = load_packed(packed, (worker, (2 * j + 1) * LANES), 1)
                store(candidates_grad, (chunk, first + j, k), 0.5 * dc)


@Kernel
def _block_l2_forward(task: int, worker: int, query: Array, candidates: Array, scores: Array, panel: Array) -> None:
    chunk, first, stop, j = _forward_task(task, scores)
    points = query.shape[2] // 3
    for start in range(0, points, DEPTH):
        depth = min(DEPTH, points - start)
        for axis in range(3):
            pack_transposed(candidates, chunk, j, axis * points + start, depth, panel, 3 * worker + axis)
        for i in range(first, stop):
            total = zeros(1, VECTORS)
            for k in range(depth):
                x = spread(query, (chunk, i, start + k), 1) - load_packed(panel, (3 * worker, k, 0), VECTORS)
                y = spread(query, (chunk, i, points + start + k), 1) - load_packed(
                    panel, (3 * worker + 1, k, 0), VECTORS
                )
                z = spread(query, (chunk, i, 2 * points + start + k), 1) - load_packed(
                    panel, (3 * worker + 2, k, 0), VECTORS
                )
                total -= sqrt(fma(z, z, fma(y, y, x * x)))
            if start:
                total += load_tile(scores, (chunk, i, j), 1, VECTORS)
            store(scores, (chunk, i, j), total)


@Kernel
def _block_l2_backward(
    task: int,
    worker: int,
    grad: Array,
    query: Array,  # (chunks, queries, 3, points), and so the next three
    candidates: Array,
    query_grad: Array,
    candidates_grad: Array,
    packed: Array,
) -> None:
    points = query.shape[3]
    lines = -(-points // LINE)
    chunk, line = task // lines, task % lines * LINE
    for k in range(line, min(line + LINE, points), LANES):
        for first in range(0, candidates.shape[1], CANDIDATES // 2):
            count = min(CANDIDATES // 2, candidates.shape[1] - first)
            for j in range(count):  # each candidate's x, y and z, followed by their gradients
                store_packed(
                    packed, (worker, 6 * j * LANES), as_row(load_tile(candidates, (chunk, first + j, 0, k), 3, 1))
                )
                store_packed(packed, (worker, (6 * j + 3) * LANES), zeros(1, 3))
            for i in range(query.shape[1]):
                q = load_tile(query, (chunk, i, 0, k), 3, 1)
                dq = zeros(3, 1)
                for j in range(count):
                    gap = q - as_column(load_packed(packed, (worker, 6 * j * LANES), 3))
                    squared = add_products(zeros(1, 1) + TINY, gap, gap)
                    pull = gap * (spread(grad, (chunk, i, first + j), 1) * twice_rsqrt(squared))
                    dq += pull
                    dc = load_packed(packed, (worker, (6 * j + 3) * LANES), 3)
                    store_packed(packed, (worker, (6 * j + 3) * LANES), dc + as_row(pull))
                dq *= -0.5
                store(query_grad, (chunk, i, 0, k), dq + load_tile(query_grad, (chunk, i, 0, k), 3, 1) if first else dq)
            for j in range(count):
                dc = load_packed(packed, (worker, (6 * j + 3) * LANES), 3)
                store(candidates_grad, (chunk, first + j, 0, k), 0.5 * as_column(dc))
