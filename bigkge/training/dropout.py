"""Dropout for a batch of chunks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

RESOLUTION = 1 << 24


class ChunkDropout:
    """On the CPU each chunk has its own seed, so that a result doesn't depend on which pool server gets the chunk.

    The draws there are those of `torch.rand`, which numpy makes several times as fast.
    """

    def __init__(self, device: str) -> None:
        self._generator = torch.Generator(device)
        self._streams: list[np.random.RandomState] = []

    def seeded(self, seeds: Sequence[int]) -> "ChunkDropout":
        self._generator.manual_seed(seeds[0])
        if self._generator.device.type == "cpu":
            self._streams += [np.random.RandomState() for _ in range(len(seeds) - len(self._streams))]
            for stream, seed in zip(self._streams, seeds, strict=False):
                stream.seed(seed % (1 << 32))
        return self

    def __call__(self, values: Tensor, share: float) -> Tensor:
        """The values (chunks, …) with a `share` of them dropped, and the others scaled up to make up for it."""
        if not share:
            return values
        if not values.is_cpu:
            draws = torch.rand(values.shape, generator=self._generator, device=values.device)
            return values * draws.ge_(share).div_(1 - share)
        factors, scale = np.empty(values.shape, np.float32), np.float32(1 / (1 - share))
        for stream, own in zip(self._streams, factors, strict=False):
            is_kept = stream.randint(RESOLUTION, size=own.shape, dtype=np.uint32) >= round(share * RESOLUTION)
            np.multiply(is_kept, scale, out=own)
        return values * torch.from_numpy(factors)
