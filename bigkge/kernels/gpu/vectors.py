"""Unit length, in one launch each way."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from bigkge.kernels.gpu.launch import WIDEST, RowKernel, own_rows, row_sums
from bigkge.kernels.reference import vectors as reference
from bigkge.kernels.rowwise import Rowwise


def unit_length(x: Tensor, shortest: float) -> Any:
    return _UNIT_LENGTH(x, options=(shortest,)) if x.shape[-1] <= WIDEST else NotImplemented


@triton.jit
def as_unit(x, shortest):
    return x / tl.maximum(tl.sqrt(row_sums(x * x)), shortest)


@triton.jit
def unit_gradient(x, shortest, g):
    """From the gradient `g` by `as_unit(x)`, that by `x`."""
    length = tl.sqrt(row_sums(x * x))
    inverse = 1 / tl.maximum(length, shortest)
    return (g - x * tl.where(length < shortest, 0.0, row_sums(x * g) * inverse * inverse)) * inverse


@triton.jit
def unit(shortest, x, result, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i, k, _, inside = own_rows(rows, width, ROWS, COLUMNS)
    tl.store(result + i * width + k, as_unit(tl.load(x + i * width + k, inside, 0.0), shortest), inside)


@triton.jit
def unit_backward(shortest, x, grad, x_grad, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i, k, _, inside = own_rows(rows, width, ROWS, COLUMNS)
    at = i * width + k
    tl.store(
        x_grad + at, unit_gradient(tl.load(x + at, inside, 0.0), shortest, tl.load(grad + at, inside, 0.0)), inside
    )


_UNIT_LENGTH = Rowwise(RowKernel(unit), RowKernel(unit_backward), reference.unit_length, planes=(1,), result_planes=1)
