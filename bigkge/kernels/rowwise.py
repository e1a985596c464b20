"""Runs a pair of row-by-row kernels, forward and backward, as one differentiable function."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bigkge.kernels.differentiable import dense_rows, reference_gradients
from bigkge.kernels.fallback import BuildError


class RowKernel(Protocol):
    """A kernel of either device that works row by row."""

    def over_rows(self, rows: int, width: int, *arguments: Tensor | float | None) -> None: ...


@dataclass(frozen=True)
class Rowwise:
    """A differentiable function of rows, equal to `reference(*inputs, *options)`.

    `forward` gets `(*options, *inputs, result)`, and `backward` gets `(*options, *inputs, grad, *input_grads)`. They
    see each tensor as (rows, width), or as (rows, planes, width / planes) if `planes` gives it more than one.
    """

    forward: RowKernel
    backward: RowKernel
    reference: Callable[..., Tensor]
    planes: tuple[int, ...]  # of each input
    result_planes: int  # 0 for one number a row

    def __call__(self, *inputs: Tensor | None, options: tuple[float, ...] = ()) -> Any:
        """The result, or `NotImplemented` unless the inputs are floats whose planes have one width."""
        leading, widths = set(), set()
        for tensor, planes in zip(inputs, self.planes, strict=True):
            if tensor is not None:
                if not tensor.ndim or tensor.dtype is not torch.float32:
                    return NotImplemented
                leading.add(tensor.shape[:-1])
                widths.add(tensor.shape[-1] / planes)
        if len(widths) > 1 or widths.pop() % 1:
            return NotImplemented
        if len(leading) > 1:
            shape = torch.broadcast_shapes(*leading)
            inputs = tuple(None if tensor is None else tensor.expand(*shape, -1) for tensor in inputs)
        return _Apply.apply(self, options, *inputs)


def _as_rows(tensor: Tensor | None, rows: int, planes: int) -> Tensor | None:
    if tensor is None:
        return None
    if planes == 1 and tensor.ndim == 2:
        return dense_rows(tensor)
    width = tensor.shape[-1]
    return dense_rows(tensor).reshape((rows, width) if planes == 1 else (rows, planes, width // planes))


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Rowwise, options: tuple[float, ...], *inputs: Any) -> Tensor:
        *leading, width = inputs[0].shape
        rows = math.prod(leading)
        width, wanted = width // function.planes[0], function.result_planes
        result = inputs[0].new_empty((*leading, wanted * width) if wanted else leading)
        views = [_as_rows(tensor, rows, planes) for tensor, planes in zip(inputs, function.planes, strict=True)]
        result_view = _as_rows(result, rows, wanted) if wanted else result.view(rows)
        function.forward.over_rows(rows, width, *options, *views, result_view)
        ctx.save_for_backward(*views)
        ctx.call = function, options, rows, [None if tensor is None else tensor.shape for tensor in inputs]
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        function, options, rows, shapes = ctx.call
        grads = [None if shape is None else grad.new_empty(shape) for shape in shapes]
        views = [_as_rows(tensor, rows, planes) for tensor, planes in zip(grads, function.planes, strict=True)]
        grad_view = _as_rows(grad, rows, function.result_planes) if function.result_planes else grad.reshape(rows)
        saved = ctx.saved_tensors
        try:
            function.backward.over_rows(rows, shapes[0][-1] // function.planes[0], *options, *saved, grad_view, *views)
        except BuildError as error:
            inputs = [None if view is None else view.reshape(shape) for view, shape in zip(saved, shapes, strict=True)]
            grads = list(reference_gradients(error, function.reference, [*inputs, *options], grad)[: len(inputs)])
        return None, None, *grads
