"""Decides where a run's work happens, and opens a worker group there. Ray is loaded only for a run with workers."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from bigkge.cluster.address import in_cluster
from bigkge.cluster.layout import whole_gpus
from bigkge.config import Config
from bigkge.hardware import computing, fit_to_limit, local_device, usable_cores
from bigkge.inference.scorer import ScorerGroup
from bigkge.kernels import use_threads, using_kernels
from bigkge.location import Location
from bigkge.pipeline.sizing import Budget
from bigkge.pipeline.stored_run import StoredRun
from bigkge.storage.manifest import State
from bigkge.training.settings import Attempt, Job
from bigkge.training.worker import Worker
from bigkge.training.worker_group import LocalWorkerGroup, WorkerGroup, call_all

log = logging.getLogger("bigkge")


def place(config: Config) -> Config:
    """The config with `workers`, `pool` and `device` filled in. By default the workers leave the pool its GPUs."""
    device: str | None = config.device
    workers, cluster = config.workers, None
    pool_gpus = whole_gpus(config.pool_size(workers or 1) or 0, config.pool_gpus)
    if workers != 0 and in_cluster():
        from bigkge.cluster.connection import cluster_resources

        cluster = cluster_resources()
    if cluster:
        device = device or ("cuda" if cluster.gpus else "cpu")
        workers = workers or max(1, cluster.gpus - pool_gpus if device == "cuda" else len(cluster.cores))
    else:
        device, gpus = local_device(device), torch.cuda.device_count()
        if workers is None:
            workers = max(1, gpus - pool_gpus) if device == "cuda" and gpus > 1 else int(bool(config.pool))
    if config.pool and not workers:
        log.warning("with workers=0 the networks stay in this process, so pool=%d is not used", config.pool)
    return config.replace({"workers": workers, "device": device, "pool": config.pool_size(workers)})


def stay_here_if_unshared(config: Config, folder: Location) -> Config:
    """The config of a run that names no `out`, with `workers=0` if it names none and a node can't see `folder`."""
    if config.workers is not None or folder.remote or not in_cluster():
        return config
    from bigkge.cluster.connection import nodes_without_access

    if not (unshared := nodes_without_access(folder)):
        return config
    log.warning(
        "the node %s can't see %s, so only this node trains; to use them all, "
        "give an `out` that every node mounts at the same path, or an s3:// one",
        unshared[0],
        folder,
    )
    return config.replace({"workers": 0})


@contextmanager
def open_worker_group(config: Config, attempt: Attempt, replacing: bool = False) -> Iterator[WorkerGroup]:
    """A worker group, on Ray or in this process. When `replacing` a lost one, room for fewer workers will do."""
    assert config.device is not None
    try:
        if config.workers:
            from bigkge.cluster.worker_group import ray_worker_group

            with ray_worker_group(config, attempt, replacing) as worker_group:
                yield worker_group
        else:
            threads = torch.get_num_threads()
            use_threads(config.threads or usable_cores())
            try:
                with using_kernels(config.kernels), computing():
                    yield LocalWorkerGroup(config.device, config.has_networks and attempt.owns_run)
            finally:
                use_threads(threads)
    finally:
        attempt.close_working()


def memory_budget(config: Config, worker_group: WorkerGroup) -> Budget:
    """Each worker's budget: `memory`, as far as its container and its GPU allow, or by default most of what is free."""
    gpu = worker_group.free_memory("cuda") if config.device == "cuda" else None
    if config.memory is None:
        return Budget(worker_group.free_memory("cpu"), gpu)
    if gpu is None:
        return Budget(fit_to_limit(config.memory, worker_group.memory_limit()))
    return Budget(min(config.memory, worker_group.free_memory("cpu")), min(config.memory, gpu))


def scorers_of(worker_group: WorkerGroup, state: State) -> ScorerGroup:
    """The group's workers, as scorers of a committed state."""
    scorers: Any = partial(call_all, worker_group, "workers", Worker.infer, state)
    return scorers


@contextmanager
def scorers_for(run: StoredRun, workers: int | None) -> Iterator[ScorerGroup]:
    """Scorers of an opened run: its own, or Ray workers, and then only they need the device. None is any cluster's."""
    if not workers and (workers == 0 or not in_cluster()):
        yield run.scorer.alone
        return
    anew = {"threads": None, "pool": None, "pool_gpus": 0, "kernels": "tuned"}
    config = place(run.config.replace({"workers": workers, "device": run.device} | anew))
    attempt = Attempt(run.folder, None, uuid.uuid4().hex[:12], owns_run=False)
    with open_worker_group(config, attempt) as worker_group:
        worker_group.start(Job(run.snapshot.graph, attempt, config.train, config.seed, bf16=False))
        yield scorers_of(worker_group, run.snapshot.state)
