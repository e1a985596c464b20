"""The workers and network owners of a run, as the driver sees them, and the crew that is this process."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar

import psutil
import torch

from bigkge.errors import BigKGEError
from bigkge.training.member import Member
from bigkge.training.networks import NetworkOwner, Reply, Request
from bigkge.training.pool_client import Send
from bigkge.training.settings import Job
from bigkge.training.worker import Links, Worker

T = TypeVar("T")
Role = Literal["workers", "owners"]


class MemberLost(BigKGEError):
    """A worker or a pool actor died or hung. A new crew can go on from the last commit."""


class Crew(Protocol):
    def size(self, role: Role) -> int: ...

    def free_memory(self) -> int:
        """The bytes that each worker can count on, on its device."""

    def start(self, job: Job) -> None: ...

    def call(self, role: Role, method: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> list[T]:
        """Run a method on the first `len(arguments)` members of a role at once, each with its own arguments."""

    def status(self) -> tuple[int, float]:
        """The triples and the summed loss of the round under way."""


def call_all(crew: Crew, role: Role, method: Callable[..., T], *arguments: Any) -> list[T]:
    return crew.call(role, method, [arguments] * crew.size(role))


def free_memory(device: str) -> int:
    """What this process has, and most of what is free."""
    on_host = psutil.Process().memory_info().rss + int(0.8 * psutil.virtual_memory().available)
    return min(on_host, int(0.8 * torch.cuda.mem_get_info()[0])) if device == "cuda" else on_host


def direct(owner: NetworkOwner) -> Send:
    def send(request: Request) -> Callable[[], Reply]:
        reply = owner.answer(request)
        return lambda: reply

    return send


class LocalCrew:
    """One worker, and for ParamE one owner of all the networks, in this process."""

    def __init__(self, device: str, networks: bool) -> None:
        self._device, self._networks = device, networks
        self._members: dict[Role, Sequence[Member]] = {}

    def size(self, role: Role) -> int:
        return int(role == "workers" or self._networks)

    def free_memory(self) -> int:
        return free_memory(self._device)

    def start(self, job: Job) -> None:
        owners = [NetworkOwner(job, 0, 1, self._device)] if self._networks else []
        self._worker = Worker(job, 0, self._device, Links(pool=[direct(owner) for owner in owners]))
        self._members = {"workers": [self._worker], "owners": owners}

    def call(self, role: Role, method: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> list[T]:
        return [method(member, *own) for member, own in zip(self._members[role], arguments, strict=False)]

    def status(self) -> tuple[int, float]:
        return self._worker.status()
