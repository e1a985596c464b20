"""The shards that a worker holds on its device, and their traffic to and from files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bigkge.hardware import empty_table
from bigkge.kernels.adagrad import gather_rows
from bigkge.storage.arrays import StoredFile
from bigkge.storage.sharding import Sharding
from bigkge.storage.shards import CODEC
from bigkge.storage.workspace import Workspace
from bigkge.training.optimisers import OPTIMISER
from bigkge.training.parameters import Diverged, RowTable, take_gradients


def slot_count(shards: int, resident: int) -> int:
    """How many shards a worker has room for: a visit's two groups, and a third on its way out or in."""
    return min(shards, resident + resident // 2)


def write_shard(workspace: Workspace, shard: int, vectors: Tensor, state: Tensor) -> StoredFile:
    # A gradient that was not finite leaves its mark in the state, which is far quicker to check than the vectors.
    if not np.isfinite(state.numpy()).all():
        raise Diverged.now()
    return workspace.write(f"entities-{shard:04}", CODEC.arrays(vectors.numpy(), state.numpy()))


@dataclass
class Slot:
    index: int
    source: str | None  # the file that it equals; None once it is trained


class ResidentShards:
    """One table with a slot for each shard held. A visit's entities are found through `rows`, so nothing is moved.

    `exchange` may run on another thread during a visit: it touches only slots outside that visit. It must not compute
    with torch, which would start a second pool of OpenMP threads. With more threads than cores, OpenMP puts them all to
    sleep between operations, and training loses over a third of its speed.
    """

    def __init__(self, sharding: Sharding, dim: int, resident: int, workspace: Workspace, device: str) -> None:
        self.sharding, self.resident, self._workspace = sharding, resident, workspace
        slots = slot_count(sharding.shards, resident)
        self.vectors = RowTable.adopt(nn.Parameter(empty_table((slots * sharding.rows, dim), device)))
        self.state = empty_table((slots * sharding.rows,), device)
        self.rows = torch.empty(0, dtype=torch.long)
        self.written: dict[int, StoredFile] = {}
        self._held: dict[int, Slot] = {}
        self._free = list(range(slots))
        self._stream = torch.cuda.Stream() if device == "cuda" else None
        shapes = ((sharding.rows, dim), (sharding.rows,)) if self._stream else ()
        self._pinned = [torch.empty(shape, pin_memory=True) for shape in shapes]

    def rows_of(self, entities: Tensor) -> Tensor:
        """Where some of the visit's entities are in the table. For a step's few, numpy is several times as quick."""
        return torch.from_numpy(self.rows.numpy()[entities.numpy()]) if entities.is_cpu else self.rows.take(entities)

    def __getitem__(self, entities: Tensor) -> Tensor:
        """The vectors of some of the visit's entities. Their gradients are applied by the next `step`."""
        return self.vectors[self.rows_of(entities)]

    def peek(self, entities: Tensor) -> Tensor:
        return gather_rows(self.vectors.data, self.rows_of(entities.flatten())).view(*entities.shape, -1)

    def add_gradient(self, entities: Tensor, gradient: Tensor) -> None:
        """For vectors from `peek`, whose gradient was computed elsewhere."""
        self.vectors.pieces.append((self.rows_of(entities.flatten()), gradient.flatten(0, -2)))

    def step(self, rate: float, max_norm: float | None) -> None:
        if pieces := take_gradients(self.vectors):
            OPTIMISER.step(self.vectors.data, self.state.unsqueeze(1), pieces, rate, max_norm)

    def hold(self, shards: Sequence[int], files: Sequence[StoredFile]) -> None:
        """Have `shards` ready to train. `files` is every shard's newest file."""
        for shard, slot in list(self._held.items()):
            if slot.source not in (None, files[shard].name):
                self._free.append(self._held.pop(shard).index)
        self._read(shards, files, keep=shards)
        ranges = [torch.arange(self._range(shard).start, self._range(shard).stop) for shard in shards]
        self.rows = torch.cat([self.rows.new_empty(0).cpu(), *ranges]).to(self.state.device)
        for shard in shards:
            self._held[shard].source = None

    def exchange(self, visit: Sequence[int], ahead: Sequence[int], files: Sequence[StoredFile]) -> None:
        """Write what the last visit left behind, then read what the next will need, as far as there is room."""
        self.write(self._held.keys() - {*visit, *ahead})
        self._read(ahead, files, keep=[*visit, *ahead])

    def write(self, shards: Iterable[int] | None = None) -> None:
        """Write those of `shards`, or of all, that were trained since they were last written. They stay held."""
        for shard in sorted(self._held if shards is None else shards):
            if self._held[shard].source is None:
                on_host = self._on_host(shard)
                self._copy(on_host, self._on_device(shard))
                self.written[shard] = write_shard(self._workspace, shard, *on_host)
                self._held[shard].source = self.written[shard].name

    def _read(self, shards: Sequence[int], files: Sequence[StoredFile], keep: Sequence[int]) -> None:
        for shard in (shard for shard in shards if shard not in self._held):
            if not self._free:
                leaving = next((other for other in self._held if other not in keep), None)
                if leaving is None:
                    return
                self.write([leaving])
                self._free.append(self._held.pop(leaving).index)
            stored = self.written.get(shard, files[shard])
            self._held[shard] = Slot(self._free.pop(), stored.name)
            on_host = self._on_host(shard)
            with self._workspace.open(stored) as file:
                CODEC.read_vectors(file, into=on_host[0].numpy())
                CODEC.read_state(file, into=on_host[1].numpy())
            self._copy(self._on_device(shard), on_host)

    def _range(self, shard: int) -> slice:
        start = self._held[shard].index * self.sharding.rows
        return slice(start, start + self.sharding.size(shard))

    def _on_device(self, shard: int) -> list[Tensor]:
        return [self.vectors.data[self._range(shard)], self.state[self._range(shard)]]

    def _on_host(self, shard: int) -> list[Tensor]:
        """Where a shard is read to and written from: its slot, or on a GPU a pinned buffer."""
        return [buffer[: self.sharding.size(shard)] for buffer in self._pinned] or self._on_device(shard)

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        if self._stream:
            with torch.cuda.stream(self._stream):
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source, non_blocking=True)
            self._stream.synchronize()
