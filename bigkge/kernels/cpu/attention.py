"""Attention of one probe over a few vectors of its own, which batched matrix products do slowly."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bigkge.kernels.cpu.launch import Array, Kernel, subroutine, task_rows
from bigkge.kernels.cpu.tile_memory import load, store
from bigkge.kernels.cpu.tiles import LANES, fma, zeros
from bigkge.kernels.cpu.vectors import row_dot
from bigkge.kernels.differentiable import all_float32, dense_rows, reference_gradients
from bigkge.kernels.fallback import BuildError
from bigkge.kernels.reference import attention as reference


def attend(probe: Tensor, context: Tensor, present: Tensor) -> Any:
    if not all_float32(probe, context):
        return NotImplemented
    count, dim = context.shape[-2:]
    rows = probe.reshape(-1, dim), context.reshape(-1, count, dim), present.reshape(-1, count)
    return _Attend.apply(*map(dense_rows, rows)).view_as(probe)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, probe: Tensor, context: Tensor, present: Tensor) -> Tensor:
        weights, result = probe.new_empty(present.shape), probe.new_empty(probe.shape)
        _attend.over_rows(len(probe), context[0].numel(), probe, context, present, weights, result)
        ctx.save_for_backward(probe, context, present, weights)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        probe, context, present, weights = ctx.saved_tensors
        inputs = probe, context, weights
        grads = [tensor.new_empty(tensor.shape) for tensor in inputs]
        try:
            _attend_backward.over_rows(len(probe), context[0].numel(), *inputs, dense_rows(grad), *grads)
        except BuildError as error:
            return tuple(reference_gradients(error, reference.attend, (probe, context, present), grad))
        return grads[0], grads[1], None


@subroutine
def weighted_sum(weights: Array, context: Array, result: Array, i: int) -> None:
    """`result[i] = weights @ context`. A row whose weight is zero is not read."""
    for k in range(0, context.shape[1], LANES):
        total = zeros(1, 1)
        for j in range(context.shape[0]):
            if weights[j] != 0:
                total = fma(load(context, (j, k)), weights[j], total)
        store(result, (i, k), total)


@subroutine
def attention_weights(probe: Array, i: int, context: Array, present: Array, weights: Array) -> None:
    count, highest, total = context.shape[0], -math.inf, 0.0
    for j in range(count):
        weights[j] = row_dot(probe, i, context, j) if present[j] else -math.inf
        highest = max(highest, weights[j])
    for j in range(count):
        weights[j] = math.exp(weights[j] - highest) if present[j] else 0.0
        total += weights[j]
    for j in range(count if total else 0):
        weights[j] /= total


@subroutine
def logit_gradients(grad: Array, i: int, context: Array, weights: Array, logits_grad: Array) -> None:
    mean = 0.0
    for j in range(context.shape[0]):
        logits_grad[j] = row_dot(grad, i, context, j) if weights[j] != 0 else 0.0
        mean += weights[j] * logits_grad[j]
    for j in range(context.shape[0]):
        logits_grad[j] = weights[j] * (logits_grad[j] - mean)


@Kernel
def _attend(
    task: int, thread: int, step: int, probe: Array, context: Array, present: Array, weights: Array, result: Array
) -> None:
    for i in task_rows(task, step, probe.shape[0]):
        attention_weights(probe, i, context[i], present[i], weights[i])
        weighted_sum(weights[i], context[i], result, i)


@Kernel
def _attend_backward(
    task: int,
    thread: int,
    step: int,
    probe: Array,
    context: Array,
    weights: Array,
    grad: Array,
    probe_grad: Array,
    context_grad: Array,
    logits_grad: Array,
) -> None:
    for i in task_rows(task, step, probe.shape[0]):
        logit_gradients(grad, i, context[i], weights[i], logits_grad[i])
        for j in range(context.shape[1]):
            for k in range(0, probe.shape[1], LANES):
                context_part = fma(load(grad, (i, k)), weights[i, j], load(probe, (i, k)) * logits_grad[i, j])
                store(context_grad, (i, j, k), context_part)
        weighted_sum(logits_grad[i], context[i], probe_grad, i)
