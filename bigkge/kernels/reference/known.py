"""Look-ups in the training triples: which negatives are true answers, and how often an entity is an answer."""

import torch
from torch import Tensor


def known_mask(
    keys: Tensor, starts: Tensor, relations: int, anchors: Tensor, relation: Tensor, negatives: Tensor
) -> Tensor:
    entities = len(starts) - 1
    wanted = ((anchors.long() * relations + relation) * entities).unsqueeze(2) + negatives.unsqueeze(1)
    if not len(keys):
        return torch.zeros_like(wanted, dtype=torch.bool)
    return keys[torch.searchsorted(keys, wanted).clamp_max_(len(keys) - 1)] == wanted


def answer_counts(
    answered: Tensor, starts: Tensor, counts: Tensor, relations: int, entities: Tensor, relation: Tensor
) -> Tensor:
    if not len(answered):
        return counts.new_zeros(entities.shape)
    # A binary search among each entity's entries, for the last whose relation is at most the wanted one.
    place, end, last = starts[entities], starts[entities + 1], len(answered) - 1
    for bit in reversed(range(relations.bit_length())):
        further = place + (1 << bit)
        place = torch.where((further < end) & (answered[further.clamp_max(last)] <= relation), further, place)
    return torch.where(
        (place < end) & (answered[place.clamp_max(last)] == relation), counts[place.clamp_max(last)], 0.0
    )


def own_answer_mask(answers: Tensor, negatives: Tensor) -> Tensor:
    return answers.unsqueeze(2) == negatives.unsqueeze(1)


def spread_edges(
    keys: Tensor, starts: Tensor, relations: int, anchors: Tensor, turns: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    first, entities = starts[anchors].unsqueeze(-1), len(starts) - 1
    degree, slots = starts[anchors + 1].unsqueeze(-1) - first, torch.arange(count, device=anchors.device)
    picks = (turns.unsqueeze(-1) + slots * degree.clamp_min(count) // count) % degree.clamp_min(1)
    present = slots < degree
    chosen = keys[(first + picks).clamp_max_(len(keys) - 1)] * present
    return chosen % entities, chosen // entities % relations, present
