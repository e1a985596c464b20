"""Tries a tuned kernel against its reference on a small example, since a device may be one that no test has met."""

import importlib
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from bigkge.kernels.reference.context import Context
from bigkge.kernels.reference.losses import NAMES, LossFormula, Offsets

TOLERANCE = 0.01  # as a share of a result's length; bfloat16 is within it
WITHOUT_AUTOGRAD = ("adagrad_step", "answer_counts", "attend_to_context", "context_gradients", "loss_gradients")
# Sizes that are no multiple of any tile's.
CHUNKS, TRIPLES, NEGATIVES, POINTS, ENTITIES, RELATIONS, NEIGHBOURS = 2, 37, 21, 11, 23, 3, 3


def examples(device: torch.device) -> dict[str, list[tuple[Any, ...]]]:
    """Lists of arguments for the kernels that a GPU has, by `file.function`. They are the same at each call."""
    generator, dim, rows = torch.Generator().manual_seed(0), 3 * POINTS, CHUNKS * TRIPLES

    def floats(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(device)

    def ids(limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=generator, device="cpu").to(device)

    queries, candidates = floats(CHUNKS, TRIPLES, dim), floats(CHUNKS, NEGATIVES, dim)
    scores = floats(rows), floats(rows, NEGATIVES), ids(5, rows, NEGATIVES) == 0, floats(rows).abs()
    offsets = Offsets(floats(rows), floats(RELATIONS, NEGATIVES), ids(RELATIONS, rows))
    losses = [(LossFormula(name, 0.5, 2.0), *scores, offsets if name == "softmax" else None) for name in NAMES]
    keys = torch.arange(0, ENTITIES * RELATIONS * ENTITIES, 4, device=device)
    known = keys, torch.searchsorted(keys, torch.arange(ENTITIES + 1, device=device) * RELATIONS * ENTITIES), RELATIONS
    distinct = torch.arange(NEGATIVES, device=device).repeat(CHUNKS, 1)
    answered = (keys % (RELATIONS * ENTITIES)).int()
    places = torch.broadcast_tensors(ids(ENTITIES, 1, NEGATIVES), ids(RELATIONS * ENTITIES, TRIPLES, 1))
    slots = CHUNKS, TRIPLES, NEIGHBOURS
    neighbours = ids(ENTITIES, *slots), ids(RELATIONS, *slots), ids(2, *slots) == 0
    context = Context(floats(ENTITIES, dim), floats(RELATIONS, 4 * POINTS), *neighbours)
    pieces = [(ids(limit, rows), floats(rows, dim)) for limit in (2, ENTITIES)]
    return {
        "adagrad.adagrad_step": [
            (floats(ENTITIES, dim), floats(ENTITIES, 1), pieces, 0.5, 5.0),
            (floats(ENTITIES, dim), floats(ENTITIES, dim), pieces, 0.5, None),
            (floats(ENTITIES, dim), floats(ENTITIES, dim), [(None, floats(ENTITIES, dim))], 0.5, None),
        ],
        "context.attend_to_context": [(queries, context)],
        "context.context_gradients": [(queries, context, floats(*queries.shape))],
        "distances.block_l2_scores": [(queries, candidates)],
        "distances.l1_scores": [(queries, candidates, scale) for scale in (None, floats(*queries.shape))],
        "fourier.rfft": [(queries,)],
        "known.answer_counts": [(answered, known[1], floats(len(keys)), RELATIONS * ENTITIES, *places)],
        "known.known_mask": [(*known, ids(ENTITIES, CHUNKS, TRIPLES), ids(RELATIONS, CHUNKS, TRIPLES), distinct)],
        "known.spread_edges": [(*known, ids(ENTITIES, rows), ids(1 << 40, rows), NEIGHBOURS)],
        "losses.loss_gradients": losses,
        "losses.weighted_loss": losses,
        "pairs.block_l2_pair_scores": [(queries, floats(*queries.shape))],
        "products.dot_scores": [(queries, candidates, bf16) for bf16 in (False, True)],
        "rotation.rotate": [(queries, floats(CHUNKS, TRIPLES, 4 * POINTS), -1.0)],
        "vectors.unit_length": [(queries, 5.7)],
    }


def agrees_with_reference(name: str, tuned: Callable[..., Any], device: torch.device) -> bool:
    """Whether a kernel gives its reference's results and gradients. One without an example is checked by its step."""
    if name not in (own := examples(device)):
        return True
    file, function = name.split(".")
    reference = getattr(importlib.import_module(f"bigkge.kernels.reference.{file}"), function)
    for arguments, same in zip(own[name], examples(device)[name], strict=True):
        if (found := _outcome(tuned, arguments)) is not None:
            expected = _outcome(reference, same)
            assert expected is not None
            for ours, theirs in zip(found, expected, strict=True):
                if ours.shape != theirs.shape or not (ours - theirs).norm() <= TOLERANCE * theirs.norm():
                    return False
    return True


def _outcome(kernel: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Tensor] | None:
    """A kernel's results with their gradients, or what it has changed in place. None if it has no code for them."""
    floats = [each for each in arguments if isinstance(each, Tensor) and each.is_floating_point()]
    with torch.set_grad_enabled(kernel.__name__ not in WITHOUT_AUTOGRAD):
        for tensor in floats:
            tensor.requires_grad_(torch.is_grad_enabled())
        if (result := kernel(*arguments)) is NotImplemented:
            return None
        outcome = _tensors(floats if result is None else result)
        if isinstance(result, Tensor) and result.requires_grad:
            slopes = torch.arange(outcome[0].numel(), device=result.device).cos().view_as(outcome[0])
            outcome += torch.autograd.grad(outcome[0], floats, slopes)
    return [tensor.detach().float() for tensor in outcome]


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [torch.view_as_real(value) if value.is_complex() else value]
    if isinstance(value, tuple) and len(value) == 2:  # rows with their gradients, which may come in any order
        return [(value[1] * value[0].float().cos().unsqueeze(1)).sum(0)]
    return [tensor for part in (vars(value).values() if is_dataclass(value) else value) for tensor in _tensors(part)]
