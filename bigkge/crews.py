"""Decides where a run's work happens, and opens a crew there. Ray is loaded only for a run with workers."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import psutil
import torch

from bigkge.config import Config
from bigkge.errors import UserError
from bigkge.inference.scorer import Team
from bigkge.location import Location
from bigkge.models.kernels import use_threads
from bigkge.models.parame import ParamE
from bigkge.models.registry import model_class
from bigkge.storage.manifest import State
from bigkge.training.crew import Crew, LocalCrew, call_all
from bigkge.training.settings import Attempt
from bigkge.training.worker import Worker

log = logging.getLogger("bigkge")


def usable_cores() -> int:
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical


def cluster_address() -> str | None:
    """Where a running Ray cluster is: RAY_ADDRESS, or the one that `ray start` began here, if it still listens."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    marker = Path(os.environ.get("RAY_TMPDIR") or gettempdir(), "ray", "ray_current_cluster")
    with suppress(OSError, ValueError):
        host, _, port = marker.read_text().strip().rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
        return f"{host}:{port}"
    return None


def in_cluster() -> bool:
    return ("ray" in sys.modules and sys.modules["ray"].is_initialized()) or cluster_address() is not None


def local_device(device: str | None) -> str:
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("device=cuda, but torch finds no GPU here; install a CUDA build of torch, or give device=cpu")
    return device or ("cuda" if torch.cuda.is_available() else "cpu")


def has_networks(config: Config) -> bool:
    return issubclass(model_class(config.model.name), ParamE)


def pool_size(config: Config, workers: int) -> int | None:
    if not has_networks(config):
        return config.pool
    return (1 if config.pool is None else max(config.pool, int(workers > 1))) if workers else 0


def place(config: Config) -> Config:
    """Fill in `workers`, `pool` and `device`."""
    device: str | None = config.device
    workers, cluster = config.workers, None
    if workers != 0 and in_cluster():
        from bigkge.cluster.connection import survey

        cluster = survey()
    if cluster:
        device = device or ("cuda" if cluster.gpus else "cpu")
        workers = workers or max(1, cluster.gpus if device == "cuda" else len(cluster.cores))
    else:
        device, gpus = local_device(device), torch.cuda.device_count()
        if workers is None:
            workers = gpus if device == "cuda" and gpus > 1 else int(bool(config.pool))
    if config.pool and not workers:
        log.warning("with workers=0 the networks stay in this process, so pool=%d is not used", config.pool)
    return config.replace({"workers": workers, "device": device, "pool": pool_size(config, workers)})


def stay_here_if_unshared(config: Config, folder: Location) -> Config:
    """For a run that was given no `out`: unless it asks for workers, don't fail for want of a shared folder."""
    if config.workers is not None or folder.remote or not in_cluster():
        return config
    from bigkge.cluster.connection import blind_nodes

    if not (blind := blind_nodes(folder)):
        return config
    log.warning(
        "the node %s can't see %s, so only this node trains; to use them all, "
        "give an `out` that every node mounts at the same path, or an s3:// one",
        *(blind[0], folder),
    )
    return config.replace({"workers": 0})


@contextmanager
def open_crew(config: Config, attempt: Attempt, replacing: bool = False) -> Iterator[Crew]:
    """`replacing` says that a member was lost: a cluster with room for only some of the workers will then do."""
    assert config.device is not None
    try:
        if config.workers:
            from bigkge.cluster.crew import ray_crew

            with ray_crew(config, attempt, replacing) as crew:
                yield crew
        else:
            threads = torch.get_num_threads()
            use_threads(config.threads or usable_cores())
            try:
                yield LocalCrew(config.device, has_networks(config) and attempt.owns_run)
            finally:
                use_threads(threads)
    finally:
        attempt.close_working()


def team_of(crew: Crew, state: State) -> Team:
    """The crew's workers, as scorers of a committed state."""
    team: Any = partial(call_all, crew, "workers", Worker.infer, state)
    return team
