"""A softmax over dot products and its gradients, a chunk at a time, so that a chunk's matrices stay in the cache."""

from typing import Any

from torch import Tensor

from bigkge.kernels.contrast import Contrast, Targets
from bigkge.kernels.cpu.launch import Array, Kernel, subroutine
from bigkge.kernels.cpu.losses import shift_row, softmax_row
from bigkge.kernels.cpu.products import (
    AHEAD,
    NATIVE_BF16,
    copy_matrix,
    copy_row,
    copy_transposed,
    fetch_row,
    multiply,
    pair_columns,
    pair_rows,
    workspaces,
)
from bigkge.kernels.cpu.tiles import FEATURES, HAS_PAIR_PRODUCTS
from bigkge.kernels.differentiable import flat_offsets, weighted_sum

# Of a chunk's matrices. Beyond these, a product that is cut into blocks makes better use of the cache.
LARGEST_MATRIX, LONGEST_SIDE = 1 << 18, 1024
# Torch's products use matrix instructions, Intel's or Arm's, which are far quicker than pairs in vectors.
TORCH_HAS_QUICKER_BF16 = NATIVE_BF16 and ("+amx-bf16" in FEATURES or not HAS_PAIR_PRODUCTS)
SCORES, QUERY_GRADS, NEGATIVE_GRADS = range(3)  # a chunk's products


def dot_contrast(queries: Tensor, table: Tensor, rows: Tensor, targets: Targets, bf16: bool) -> Any:
    (chunks, triples, dim), count = queries.shape, rows.shape[1]
    fits = (
        max(triples, count, dim) <= LONGEST_SIDE and max(triples * dim, count * dim, triples * count) <= LARGEST_MATRIX
    )
    if targets.loss.name != "softmax" or not fits or (bf16 and TORCH_HAS_QUICKER_BF16):
        return NotImplemented
    losses, score_grads = queries.new_empty((2, chunks * triples))
    grads = queries.new_empty(queries.shape), queries.new_empty((chunks, count, dim))
    rooms = workspaces((triples, dim), (count, dim), (dim, count), (triples, count))
    shape = max(triples, count, dim), max(triples, count, dim)
    pairs = workspaces(shape, shape, purpose="pairs") if bf16 else (None, None)
    inputs = targets.scores, targets.masked, targets.weight, *flat_offsets(targets.offsets)
    temperature = float(targets.loss.temperature)
    _contrast(
        chunks,
        grads[1].numel(),
        temperature,
        queries,
        table,
        rows,
        *inputs,
        losses,
        score_grads,
        *grads,
        *rooms,
        *pairs,
    )
    return Contrast(weighted_sum(losses, targets.weight), score_grads, grads)


@subroutine
def _product(
    left: Array, transposed: int, right: Array, result: Array, left_pairs: Array, right_pairs: Array, thread: int
) -> None:
    if left_pairs is not None:
        words = pair_rows(left, left_pairs[thread]) if transposed else pair_columns(left, left_pairs[thread])
        pair_rows(right, right_pairs[thread])
        left, right = left_pairs[thread, :, :words], right_pairs[thread, :words]
    multiply(left, transposed, right, result, 0, left_pairs)


@Kernel
def _contrast(
    chunk: int,
    thread: int,
    temperature: float,
    all_queries: Array,
    table: Array,
    rows: Array,
    positive: Array,
    masked: Array,
    weight: Array,
    positive_offsets: Array,
    offsets: Array,
    run: Array,
    losses: Array,
    score_grads: Array,
    query_grads: Array,
    negative_grads: Array,
    query_room: Array,
    negative_room: Array,
    transposed_room: Array,
    score_room: Array,
    left_pairs: Array,
    right_pairs: Array,
) -> None:
    triples, dim, count = all_queries.shape[1], all_queries.shape[2], rows.shape[1]
    queries, negatives = query_room[thread, :triples, :dim], negative_room[thread, :count, :dim]
    transposed, scores = transposed_room[thread, :dim, :count], score_room[thread, :triples, :count]
    for j in range(count):
        fetch_row(table, rows[chunk, min(j + AHEAD, count - 1)])
        copy_row(table, rows[chunk, j], negatives, j)
    copy_transposed(negatives, transposed)
    copy_matrix(all_queries[chunk], queries)
    for product in range(3):  # a loop, so that the product is compiled once
        if product == SCORES:
            left, right, result = queries, transposed, scores
        elif product == QUERY_GRADS:
            left, right, result = scores, negatives, query_grads[chunk]
        else:
            left, right, result = scores, queries, negative_grads[chunk]
        _product(left, product == NEGATIVE_GRADS, right, result, left_pairs, right_pairs, thread)
        if product == SCORES:  # their gradients take their place
            own_masks = masked[chunk * triples :]
            for i in range(triples):
                row = chunk * triples + i
                own = positive[row]
                if offsets is not None:
                    own += positive_offsets[row]
                    shift_row(scores, i, offsets, run[row], scores)
                losses[row], score_grads[row] = softmax_row(temperature, own, scores, own_masks, i, weight[row], scores)
