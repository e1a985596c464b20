"""Rotation of 3-D points by quaternions. The reference has the formula.

A kernel's `width` is the number of points. A vector of points is three tiles, and one of quaternions four.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from bigkge.kernels.gpu.launch import WIDEST, RowKernel, own_rows
from bigkge.kernels.reference import rotation as reference
from bigkge.kernels.rowwise import Rowwise

SMALLEST_SQUARE = tl.constexpr(reference.SMALLEST_SQUARE)


def rotate(points: Tensor, quaternions: Tensor, sign: float) -> Any:
    return _ROTATE(points, quaternions, options=(sign,)) if points.shape[-1] <= WIDEST else NotImplemented


@triton.jit
def load_points(array, row, k, width, inside):
    at = array + row * 3 * width + k
    return tl.load(at, inside, 0.0), tl.load(at + width, inside, 0.0), tl.load(at + 2 * width, inside, 0.0)


@triton.jit
def store_points(array, row, k, width, inside, x, y, z):
    at = array + row * 3 * width + k
    tl.store(at, x, inside)
    tl.store(at + width, y, inside)
    tl.store(at + 2 * width, z, inside)


@triton.jit
def load_quaternions(array, row, k, width, inside, sign):
    """A `sign` of -1 gives the inverse rotation."""
    x, y, z = load_points(array + row * width + width, row, k, width, inside)
    return sign * tl.load(array + row * 4 * width + k, inside, 0.0), x, y, z


@triton.jit
def store_quaternions(array, row, k, width, inside, w, x, y, z):
    tl.store(array + row * 4 * width + k, w, inside)
    store_points(array + row * width + width, row, k, width, inside, x, y, z)


@triton.jit
def _cross(a, b, c, x, y, z):
    return b * z - c * y, c * x - a * z, a * y - b * x


@triton.jit
def _factor(w, a, b, c):
    return 2 / tl.maximum(w * w + a * a + b * b + c * c, SMALLEST_SQUARE)


@triton.jit
def rotated(x, y, z, w, a, b, c):
    """The points `(x, y, z)`, turned by the quaternions `(w, a, b, c)`."""
    tx, ty, tz = _cross(a, b, c, x, y, z)
    ux, uy, uz = _cross(a, b, c, tx, ty, tz)
    factor = _factor(w, a, b, c)
    return x + factor * (w * tx + ux), y + factor * (w * ty + uy), z + factor * (w * tz + uz)


@triton.jit
def rotation_gradients(x, y, z, w, a, b, c, sign, gx, gy, gz):
    """From the gradient by `rotated`, those by the points and by the quaternions as they are stored."""
    bx, by, bz = rotated(gx, gy, gz, -w, a, b, c)
    # Only a change of q's direction counts. The gradient is 2 q (0, torque) / |q|², a quaternion product.
    factor = _factor(w, a, b, c)
    tx, ty, tz = _cross(factor * x, factor * y, factor * z, bx, by, bz)
    ux, uy, uz = _cross(a, b, c, tx, ty, tz)
    return bx, by, bz, -sign * (a * tx + b * ty + c * tz), w * tx + ux, w * ty + uy, w * tz + uz


@triton.jit
def turn(sign, points, quaternions, result, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i, k, _, inside = own_rows(rows, width, ROWS, COLUMNS)
    x, y, z = load_points(points, i, k, width, inside)
    w, a, b, c = load_quaternions(quaternions, i, k, width, inside, sign)
    x, y, z = rotated(x, y, z, w, a, b, c)
    store_points(result, i, k, width, inside, x, y, z)


@triton.jit
def turn_backward(
    sign,
    points,
    quaternions,
    grad,
    points_grad,
    quaternions_grad,
    rows,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    i, k, _, inside = own_rows(rows, width, ROWS, COLUMNS)
    x, y, z = load_points(points, i, k, width, inside)
    w, a, b, c = load_quaternions(quaternions, i, k, width, inside, sign)
    gx, gy, gz = load_points(grad, i, k, width, inside)
    x, y, z, w, a, b, c = rotation_gradients(x, y, z, w, a, b, c, sign, gx, gy, gz)
    store_points(points_grad, i, k, width, inside, x, y, z)
    store_quaternions(quaternions_grad, i, k, width, inside, w, a, b, c)


_ROTATE = Rowwise(RowKernel(turn), RowKernel(turn_backward), reference.rotate, planes=(3, 4), result_planes=3)
