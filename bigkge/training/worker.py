"""A shard worker. It is the same in the trainer's own process and in a Ray actor."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from bigkge.hardware import release_freed_memory
from bigkge.inference.scorer import Scorer
from bigkge.inference.snapshot import Snapshot
from bigkge.models.base import Model
from bigkge.models.comparators import Dot
from bigkge.models.registry import model_class, seeded
from bigkge.storage.arrays import StoredFile
from bigkge.storage.buckets import Buckets
from bigkge.storage.counts import Counts
from bigkge.storage.manifest import State
from bigkge.storage.workspace import AskPeer
from bigkge.training.batches import Batches
from bigkge.training.fused_step import quickest_step
from bigkge.training.loop import Step, train_steps
from bigkge.training.parameters import Diverged
from bigkge.training.pool_client import PoolClient, Send
from bigkge.training.pool_server import assign_networks
from bigkge.training.replica import CommittedFiles, Replica
from bigkge.training.resident import ResidentShards, write_shard
from bigkge.training.schedule import Assignment, Visit
from bigkge.training.settings import EpochSettings, Job
from bigkge.training.steps import AutogradStep
from bigkge.training.terms import GraphTerms
from bigkge.training.visit import VisitEdges
from bigkge.training.warm_start import WarmStart

T = TypeVar("T")


@dataclass(frozen=True)
class Peers:
    """A worker's ways to the others."""

    workers: int = 1
    sum_across_workers: Callable[[Tensor], None] | None = None
    ask_peer: AskPeer | None = None
    pool: Sequence[Send] = ()


@dataclass(frozen=True)
class VisitResult:
    loss: float  # summed over triples, as the mean of their two sides
    triples: int
    written: dict[int, StoredFile]


class Worker(Replica):
    def __init__(self, job: Job, number: int, device: str, peers: Peers) -> None:
        super().__init__(job, number, device, peers.ask_peer)
        graph, self._peers = job.graph, peers
        self.buckets = Buckets(graph.folder, graph.edges, graph.sharding, self.workspace.working)
        counts = Counts(graph.folder, graph.counts, self.buckets)
        self._counts = counts if job.train.uses_counts else None
        self._terms = GraphTerms.of(job.train, graph.relations, job.relation_weights, counts, device)
        self.entities: ResidentShards | None = None
        self._pool = None
        if peers.pool:
            servers = assign_networks(graph.relations, len(peers.pool))
            self._pool = PoolClient(number, peers.pool, servers, job.train.uses_counts)
        self._edges: dict[Visit, VisitEdges] = {}
        self._stream = torch.cuda.Stream() if device == "cuda" else None  # for indexing the next visit
        self._has_context = model_class(graph.settings.name).neighbours is not Model.neighbours
        self._scorer: Scorer | None = None
        self._fresh: dict[int, StoredFile] = {}
        self._triples, self._loss = 0, torch.zeros((), dtype=torch.float64, device=device)

    def status(self) -> tuple[int, float]:
        """The triples and the summed loss of the visit under way. Another thread may ask."""
        return self._triples, float(self._loss) / 2

    def initialise(self, warm: WarmStart | None, resident: int) -> None:
        super().initialise(warm, resident)
        sharding, model = self.job.graph.sharding, self.relations.model
        mine = range(self.number, sharding.shards, self._peers.workers)
        step = max(1, resident // 2) if warm else 1  # each step of a warm start reads its whole source
        for shards in (mine[start : start + step] for start in range(0, len(mine), step)):
            sizes = [sharding.size(shard) for shard in shards]
            vectors, state = torch.empty(sum(sizes), model.dim), torch.zeros(sum(sizes))
            for shard, part in zip(shards, vectors.split(sizes), strict=True):
                with seeded(self.job.seed, shard, 1):
                    model.initialise(part)
            if radius := model.max_norm("entities"):
                vectors.renorm_(2, 0, radius)
            if warm:
                warm.fill_entities([sharding.ids(shard) for shard in shards], vectors, state)
            for shard, *parts in zip(shards, vectors.split(sizes), state.split(sizes), strict=True):
                self._fresh[shard] = write_shard(self.workspace, shard, *parts)
            del vectors, part, parts

    def train(self, assignment: Assignment, phase: EpochSettings, files: Sequence[StoredFile]) -> VisitResult:
        """Do this worker's part of a round. `files` is every shard's newest file."""
        self._scorer, self._triples = None, 0
        self._loss.zero_()
        self.workspace.keep_only(files)
        if self.entities is None or self.entities.resident != phase.resident:
            self.entities = None
            release_freed_memory()
            graph = self.job.graph
            self.entities = ResidentShards(
                graph.sharding, graph.settings.dim, phase.resident, self.workspace, self.device
            )
        entities, visit = self.entities, assignment.visit
        shards = visit.shards if visit else ()
        entities.hold(shards, files)
        self._edges = {key: edges for key, edges in self._edges.items() if key == visit}
        self._read_edges(visit)
        with ThreadPoolExecutor(1) as background:
            traffic = [
                background.submit(entities.exchange, shards, assignment.read_ahead, files),
                background.submit(self._read_edges, assignment.following),
            ]
            self._train_visit(entities, assignment, phase)
            triples, loss = self.status()  # on a GPU this also waits for the last step
        for future in traffic:
            future.result()
        if not math.isfinite(loss):
            raise Diverged.now()
        entities.write(assignment.hand_over)
        written, entities.written, self._triples = entities.written, {}, 0
        self._loss.zero_()
        return VisitResult(loss, triples, written)

    def _read_edges(self, visit: Visit | None) -> None:
        if visit and visit not in self._edges:
            settings = self.job.train
            with_known = bool(settings.mask or settings.by_degree or self._has_context)
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                self._edges[visit] = VisitEdges.read(self.buckets, self._counts, visit, self.device, with_known)
            if self._stream:
                self._stream.synchronize()
            release_freed_memory()

    def _train_visit(self, entities: ResidentShards, assignment: Assignment, phase: EpochSettings) -> None:
        job, model, visit = self.job, self.relations.model, assignment.visit
        model.stage = phase.stage
        if isinstance(model.comparator, Dot):
            model.comparator.bf16 = job.bf16
        edges = self._edges[visit] if visit else VisitEdges.none()
        seed = job.seed, phase.epoch, visit.number if visit else 0, 2
        random = np.random.default_rng(seed)
        batches = Batches(edges, job.train, self._terms, model.by_relation, random, self.device)
        steps: Iterable[Step] = ((batch, None) for batch in batches)
        merge = self._peers.sum_across_workers
        if self._pool:
            steps = self._pool.steps(batches, model, entities, job.train.relation_rate * phase.rate, random)
            merge = None
        elif merge:
            self.relations.begin_merging()
        done = merged = 0

        def merge_up_to(count: int) -> None:
            nonlocal merged
            while merge and merged < count:
                self.relations.merge(merge)
                merged += 1

        def after_step(loss: Tensor) -> None:
            nonlocal done
            done += 1
            self._loss += loss
            self._triples = len(edges.trained) * done // len(batches)
            merge_up_to(assignment.merges * done // len(batches))

        reference = AutogradStep(model, job.train, entities, edges.known, batches.generator)
        step = quickest_step(reference, self.relations, job.bf16)
        rates = job.train.rate * phase.rate, job.train.relation_rate * phase.rate
        with seeded(*seed), torch.enable_grad():
            train_steps(steps, step, entities, self.relations, *rates, after_step)
        merge_up_to(assignment.merges)

    def publish(self, files: Sequence[StoredFile]) -> CommittedFiles:
        self.workspace.keep_only(files)
        mine = ((shard, file) for shard, file in enumerate(files) if file.holder == self.number)
        return CommittedFiles({shard: self.workspace.publish(file) for shard, file in mine})

    def flush(self) -> dict[int, StoredFile]:
        """Write every shard that has changed."""
        written, self._fresh = self._fresh, {}
        if self.entities:
            self.entities.write()
            written, self.entities.written = self.entities.written, {}
        return written

    def infer(self, state: State, function: Callable[..., T], *arguments: Any) -> T:
        """Be one of a `ScorerGroup` of scorers of a committed state. The training table makes room for it."""
        if self._scorer is None or self._scorer.snapshot.state != state:
            self.entities, self._edges = None, {}
            release_freed_memory()
            snapshot = Snapshot(self.job.graph, state)
            self._scorer = Scorer(snapshot, self.device, self.workspace.working, self.number, self._peers.workers)
            self._scorer.buckets = self.buckets
        with torch.no_grad():
            return function(self._scorer, *arguments)
