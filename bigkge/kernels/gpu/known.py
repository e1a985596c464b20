"""Look-ups in the training triples, each in one launch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bigkge.kernels.gpu.launch import TILE, WIDEST, any_of, launch, over_rows, own_rows


def known_mask(
    keys: Tensor, starts: Tensor, relations: int, anchors: Tensor, relation: Tensor, negatives: Tensor
) -> Any:
    if (count := negatives.shape[1]) > WIDEST:
        return NotImplemented
    masked = keys.new_empty((*anchors.shape, count), dtype=torch.bool)
    index = keys, starts, relations, len(starts) - 1
    over_rows(mark_known, anchors.numel(), count, *index, anchors, relation, negatives, anchors.shape[1], masked)
    return masked


def answer_counts(
    answered: Tensor, starts: Tensor, counts: Tensor, relations: int, entities: Tensor, relation: Tensor
) -> Tensor:
    found, strides = counts.new_empty(entities.shape), (*entities.stride(), *relation.stride())
    cells = found.numel()
    # The two are often broadcast, so each is passed as the stretch of memory that it reads, with its strides.
    arguments = answered, starts, counts, _span(entities), _span(relation), *strides, found.shape[1], found
    launch(look_up, triton.cdiv(cells, TILE), *arguments, cells, COLUMNS=TILE)
    return found


def _span(matrix: Tensor) -> Tensor:
    last = sum((size - 1) * stride for size, stride in zip(matrix.shape, matrix.stride(), strict=True))
    return matrix.as_strided((last + 1,), (1,))


def spread_edges(
    keys: Tensor, starts: Tensor, relations: int, anchors: Tensor, turns: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    answers, relation = keys.new_empty((len(anchors), count)), keys.new_empty((len(anchors), count))
    present = keys.new_empty(answers.shape, dtype=torch.bool)
    index = keys, starts, relations, len(starts) - 1
    over_rows(spread, len(anchors), count, *index, anchors, turns, answers, relation, present)
    return answers, relation, present


@triton.jit
def _search(keys, starts, entity, wanted, inside):
    """A binary search for each cell, among its entity's keys. Gives its place, and whether the key is there."""
    end = tl.load(starts + entity + 1)
    low, high = tl.where(inside, tl.load(starts + entity), 0), tl.where(inside, end, 0)
    while any_of(low < high):
        middle = (low + high) // 2
        is_below = (low < high) & (tl.load(keys + middle, low < high, 0) < wanted)
        low, high = tl.where(is_below, middle + 1, low), tl.where(is_below, high, middle)
    return low, tl.load(keys + low, inside & (low < end), -1) == wanted


@triton.jit
def look_up(
    answered,
    starts,
    counts,
    entities,
    relation,
    entities_down,
    entities_across,
    relation_down,
    relation_across,
    width,
    found,
    cells,
    COLUMNS: tl.constexpr,
):
    cell = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    i, j, inside = cell // width, cell % width, cell < cells
    entity = tl.load(entities + i * entities_down + j * entities_across, inside, 0)
    wanted = tl.load(relation + i * relation_down + j * relation_across, inside, 0)
    place, is_there = _search(answered, starts, entity, wanted, inside)
    tl.store(found + cell, tl.load(counts + place, is_there, 0.0), inside)


@triton.jit
def mark_known(
    keys,
    starts,
    relations,
    entities,
    anchors,
    relation,
    negatives,
    chunk_size,
    masked,
    rows,
    count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    i, j, exists, inside = own_rows(rows, count, ROWS, COLUMNS)
    anchor = tl.load(anchors + i, exists, 0)
    wanted = (anchor * relations + tl.load(relation + i, exists, 0)) * entities
    wanted += tl.load(negatives + i // chunk_size * count + j, inside, 0)
    _, is_there = _search(keys, starts, anchor, wanted, inside)
    tl.store(masked + i * count + j, is_there, inside)


@triton.jit
def spread(
    keys,
    starts,
    relations,
    entities,
    anchors,
    turns,
    answers,
    relation,
    present,
    rows,
    count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    i, j, exists, inside = own_rows(rows, count, ROWS, COLUMNS)
    anchor = tl.load(anchors + i, exists, 0)
    first = tl.load(starts + anchor)
    degree = tl.load(starts + anchor + 1) - first
    pick = (tl.load(turns + i, exists, 0) + j * tl.maximum(degree, count) // count) % tl.maximum(degree, 1)
    key = tl.load(keys + first + pick, inside & (j < degree), 0)
    tl.store(answers + i * count + j, key % entities, inside)
    tl.store(relation + i * count + j, key // entities % relations, inside)
    tl.store(present + i * count + j, j < degree, inside)
