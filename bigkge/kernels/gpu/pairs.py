"""Block-L2 scores of each query against its own answer."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from bigkge.kernels.gpu.launch import WIDEST, RowKernel, own_rows, row_sums
from bigkge.kernels.gpu.rotation import load_points, store_points
from bigkge.kernels.reference import pairs as reference
from bigkge.kernels.rowwise import Rowwise


def block_l2_pair_scores(query: Tensor, answers: Tensor) -> Any:
    return _BLOCK_L2(query, answers) if query.shape[-1] <= WIDEST else NotImplemented


@triton.jit
def gaps(x, y, z, answers, row, k, width, inside):
    """Some points less those in a row of `answers`, and the lengths of that."""
    a, b, c = load_points(answers, row, k, width, inside)
    x, y, z = x - a, y - b, z - c
    return x, y, z, tl.sqrt(x * x + y * y + z * z)


@triton.jit
def per_length(g, length):
    """`g / length`, kept finite where a gap of zero will make it zero."""
    return g / tl.maximum(length, 1e-15)


@triton.jit
def block_l2(query, answers, scores, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i, k, exists, inside = own_rows(rows, width, ROWS, COLUMNS)
    x, y, z = load_points(query, i, k, width, inside)
    x, y, z, length = gaps(x, y, z, answers, i, k, width, inside)
    tl.store(scores + i, -row_sums(length), exists)


@triton.jit
def block_l2_backward(
    query, answers, grad, query_grad, answers_grad, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    i, k, exists, inside = own_rows(rows, width, ROWS, COLUMNS)
    x, y, z = load_points(query, i, k, width, inside)
    x, y, z, length = gaps(x, y, z, answers, i, k, width, inside)
    slope = per_length(tl.load(grad + i, exists, 0.0), length)
    store_points(query_grad, i, k, width, inside, -slope * x, -slope * y, -slope * z)
    store_points(answers_grad, i, k, width, inside, slope * x, slope * y, slope * z)


_BLOCK_L2 = Rowwise(
    RowKernel(block_l2), RowKernel(block_l2_backward), reference.block_l2_pair_scores, planes=(3, 3), result_planes=0
)
