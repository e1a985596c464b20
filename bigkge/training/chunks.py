"""The order in which a visit's triples are trained, cut into chunks."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bigkge.training.indexing import Array, as_tensor, library_of, order_by_relation

CHUNK_OVERHEAD = 24  # what one more chunk costs, in triples
RUN_LENGTH = 64  # triples of one relation; shorter runs share fewer negatives, and longer ones mix relations less


@dataclass(frozen=True)
class Chunks:
    """Stretches of an order of the triples. One that is shorter than `size` is padded with its last triple."""

    order: Tensor  # (triples,)
    first: Tensor  # (chunks,) places in `order`
    length: Tensor  # (chunks,)
    size: int

    def __len__(self) -> int:
        return len(self.first)

    def triples(self, chunks: slice) -> tuple[Tensor, Tensor]:
        """The indices of some chunks' triples, and which of those are not padding: (chunks, size)."""
        places, length = torch.arange(self.size, device=self.order.device), self.length[chunks, None]
        last = (length - 1).clamp_min_(0)
        return self.order[self.first[chunks, None] + torch.minimum(places, last)], places < length

    def padded_to(self, count: int) -> "Chunks":
        """These chunks, and empty ones after them."""
        spare = self.first.new_zeros(count - len(self))
        return Chunks(self.order, torch.cat([self.first, spare]), torch.cat([self.length, spare]), self.size)


@dataclass(frozen=True)
class Shuffler:
    """Makes the chunks of a visit whose triples have some relations."""

    relation: Array  # (triples,)
    random: np.random.Generator
    generator: torch.Generator

    def random_chunks(self, size: int) -> Chunks:
        """Every triple once, in random order."""
        return self._cut_evenly(self._permutation(len(self.relation)), size)

    def chunks_of_few_relations(self, size: int) -> Chunks:
        """Like `random_chunks`, but of runs of one relation. No chunk is padded for a rare relation's sake."""
        library = library_of(self.relation)
        order = library.roll(self._sorted_by_relation(), int(self.random.integers(RUN_LENGTH)))
        whole = len(order) - len(order) % RUN_LENGTH
        runs = order[:whole].reshape(-1, RUN_LENGTH)
        return self._cut_evenly(library.concatenate([runs[self._permutation(len(runs))].ravel(), order[whole:]]), size)

    def chunks_of_one_relation(self, size: int) -> Chunks:
        """Like `random_chunks`, but each of a single relation."""
        order = self._sorted_by_relation()
        counts = as_tensor(library_of(order).bincount(self.relation)).cpu().numpy()
        # With many relations and few triples, smaller chunks waste less on padding.
        sizes = {max(size >> halvings, 1) for halvings in range(8)}
        size = min(sizes, key=lambda size: np.ceil(counts / size).sum() * (size + CHUNK_OVERHEAD))
        return self._cut(order, counts, size, shuffled=True)

    def _permutation(self, count: int) -> Array:
        if isinstance(self.relation, Tensor):
            return torch.randperm(count, generator=self.generator, device=self.relation.device)
        return self.random.permutation(count)

    def _sorted_by_relation(self) -> Array:
        order = self._permutation(len(self.relation))
        return order[order_by_relation(self.relation[order])]

    def _cut_evenly(self, order: Array, size: int) -> Chunks:
        return self._cut(order, np.array([len(order)]), math.ceil(len(order) / math.ceil(len(order) / size)))

    def _cut(self, order: Array, counts: np.ndarray, size: int, shuffled: bool = False) -> Chunks:
        """Consecutive stretches of `order`, of `counts` triples, each cut into chunks of `size`."""
        chunks = (counts + size - 1) // size
        ends, number = (
            counts.cumsum().repeat(chunks),
            np.arange(chunks.sum()) - (chunks.cumsum() - chunks).repeat(chunks),
        )
        first = ends - counts.repeat(chunks) + number * size
        bounds = np.stack([first, np.minimum(ends - first, size)])
        if shuffled:
            bounds = bounds[:, self.random.permutation(len(first))]
        on_device = torch.from_numpy(bounds).to(self.generator.device)
        return Chunks(as_tensor(order), on_device[0], on_device[1], size)
