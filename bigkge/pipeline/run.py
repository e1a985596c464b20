"""A trained run, and everything that can be asked of it by name."""

import copy
import functools
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeVar, cast

import numpy as np
import pyarrow as pa

from bigkge.data.dataset import is_dataset
from bigkge.data.output import write_tables
from bigkge.errors import BigKGEError, UserError
from bigkge.hardware import computing
from bigkge.inference import answers, classification, export
from bigkge.inference.evaluation import Selection
from bigkge.inference.filters import Filter
from bigkge.inference.scorer import ScorerGroup
from bigkge.location import Location
from bigkge.models.base import SIDES, Side
from bigkge.pipeline.run_folder import read_metrics
from bigkge.pipeline.stored_run import StoredRun
from bigkge.pipeline.workers import open_worker_group, place, scorers_of
from bigkge.storage.arrays import DamagedFile
from bigkge.storage.buckets import SPLITS, Buckets
from bigkge.training.settings import Attempt, Job

Place = str | os.PathLike[str]
Source = Any  # a file, a DataFrame or an Arrow table
NameList = Sequence[str] | Place  # names, or a file with one a line


RESTARTS = 20  # of one question, each because a commit deleted its state

Question = TypeVar("Question", bound=Callable[..., Any])


def survives_commits(question: Question) -> Question:
    """Ask a question of one state of a `Run`, and again of the newest if training has deleted that one meanwhile.

    That happens only where the files can't be held open, as on S3.
    """

    @functools.wraps(question)
    def ask(run: "Run", *arguments: Any, **keywords: Any) -> Any:
        if run._stored.was_replaced():
            run._stored = run._stored.reopened()
        for _ in range(RESTARTS):
            view = copy.copy(run)  # another thread may move `run` on
            try:
                with computing():
                    return question(view, *arguments, **keywords)
            except DamagedFile:
                if not view._stored.was_overtaken():
                    raise
                run._stored = view._stored.reopened()
        raise BigKGEError(
            f"{run._stored.folder} is being trained, and commits faster than this can be answered; "
            "ask again when it has finished"
        )

    return cast(Question, ask)


class Run:
    """Opened by `bigkge.load`. It holds a shard at a time, so the embeddings may be larger than memory."""

    def __init__(self, folder: Place | Location, data: Place | None = None, device: str | None = None) -> None:
        _one_of("device", device, (None, "cpu", "cuda"))
        self._stored = StoredRun(Location.of(folder), None if data is None else Location.of(data), device)

    def __repr__(self) -> str:
        return f"bigkge.load({str(self._stored.folder)!r})"

    @property
    def config(self) -> dict[str, Any]:
        """The settings, with every default filled in."""
        return self._stored.config.model_dump(mode="json")

    @property
    def history(self) -> list[dict[str, Any]]:
        return [dict(record) for record in self._stored.manifest.history]

    @property
    def metrics(self) -> dict[str, Any] | None:
        """The result of training; None while it is unfinished."""
        return read_metrics(self._stored.folder)

    @survives_commits
    def evaluate(
        self,
        split: str = "test",
        *,
        triples: Source = None,
        relations: Sequence[str] | None = None,
        sample: int | None = None,
        candidates: NameList | None = None,
        protocol: Literal["filtered", "given"] | None = None,
        classify: bool = False,
        workers: int = 0,
        columns: Sequence[str] | None = None,
        encoding: str | None = None,
        side: Side | None = None,
        typed: bool = False,
    ) -> dict[str, Any]:
        """Exact filtered ranks of a split or of other `triples`; or with `classify`, triple classification.

        `side` ranks only heads or only tails. `typed` ranks among the types that a relation has in train. A query
        whose answer is not among the candidates is not ranked, and is counted in `queries_left_out`.
        """
        _one_of("side", side, (None, *SIDES))
        _one_of("split", split, SPLITS)
        _one_of("protocol", protocol, (None, "filtered", "given"))
        if is_dataset(self._stored.data):
            self._stored.dataset()
        if triples is None and not self._stored.manifest.triples[split]:
            raise UserError(f"the {split} split is empty; prepare the data with --{split}, or evaluate another")
        selection = Selection(
            relations=None if relations is None else self._stored.relations.ids(relations),
            sample=_positive("sample", sample),
            sides=(side,) if side else SIDES,
        )
        if classify:
            if (
                split == "train"
                or typed
                or not all(option is None for option in (triples, sample, candidates, protocol, side))
            ):
                raise UserError("--classify works on the whole of valid or test, and takes only --relation")
            return self._classify(split, selection)
        needs_filter = triples is not None or candidates is not None or typed
        chosen = protocol or ("filtered" if needs_filter else self._stored.config.eval.protocol)
        if chosen == "given" and needs_filter:
            raise UserError(
                "the given protocol ranks a split against its own negatives: no --triples or --candidates or --typed"
            )
        parts = self._read_triples(triples, columns=columns, encoding=encoding)
        other = None if triples is None else np.concatenate([ids for _, ids in parts])
        named = self._allowed(candidates, None)
        with self._scorers(workers) as (scorers, buckets):
            types = self._stored.relation_types(buckets) if typed else None
            allowed = Filter(SPLITS, other, named, types) if chosen == "filtered" else None
            return self._stored.rank(scorers, buckets, split, allowed, selection)

    @survives_commits
    def score(
        self, heads: Sequence[str], relations: Sequence[str], tails: Sequence[str], side: Side = "tail"
    ) -> np.ndarray:
        """Score triples, as their `side` is ranked. Higher is more plausible."""
        _one_of("side", side, SIDES)
        return self._stored.scorer.score(self._triple_ids(heads, relations, tails), side)

    @survives_commits
    def score_table(
        self, triples: Source, out: Place | None = None, *, side: Side = "tail", overwrite: bool = False, **reading: Any
    ) -> pa.Table | int:
        """Add a `score` column to triples. With `out`, stream them there and give their number."""
        _one_of("side", side, SIDES)
        tables = (
            table.append_column("score", pa.array(self._stored.scorer.score(ids, side)))
            for table, ids in self._read_triples(triples, **reading)
        )
        return _deliver(tables, out, overwrite)

    @survives_commits
    def embeddings(self, names: Sequence[str]) -> np.ndarray:
        """Entities' vectors, as the model scores them: (names, dim)."""
        return self._stored.scorer.embeddings(self._stored.entities.ids(names))

    @survives_commits
    def predict(
        self,
        head: str | None = None,
        relation: str | None = None,
        tail: str | None = None,
        top: int = 10,
        *,
        known: bool = False,
        candidates: NameList | None = None,
        type: str | None = None,
    ) -> list[dict[str, Any]]:
        """The best tails for a head, or heads for a tail.

        Unless `known`, the dataset's triples are left out, and so is the anchor if the relation has no self-loops.
        """
        if (head is None) == (tail is None):
            raise UserError("give either a head or a tail; the other is predicted")
        if relation is None and self._stored.manifest.relations > 1:
            raise UserError(f"give a relation: the graph has {self._stored.manifest.relations:,}")
        relation = self._stored.relation_list[0] if relation is None else relation
        row = {"head": head, "relation": relation, "tail": tail}
        try:
            query = pa.table({key: pa.array([None if v is None else str(v)], pa.string()) for key, v in row.items()})
        except UnicodeError as error:
            raise UserError(f"names must be text: {error}") from None
        (found,) = self._answer([query], top, known, candidates, type)
        found = found.append_column("name", found["tail" if tail is None else "head"])
        return found.select([c for c in ("name", "score", "type", "label") if c in found.column_names]).to_pylist()

    @survives_commits
    def predict_table(
        self,
        queries: Source,
        out: Place | None = None,
        top: int = 10,
        *,
        known: bool = False,
        candidates: NameList | None = None,
        type: str | None = None,
        overwrite: bool = False,
        encoding: str | None = None,
    ) -> pa.Table | int:
        """`predict` for many queries at once. With `out`, stream the answers there and give their number."""
        from bigkge.data.tables import read_queries

        rows = answers.queries_per_pass(self._stored.config.model.dim, _positive("top", top))
        tables = self._answer(read_queries(queries, encoding=encoding, rows=rows), top, known, candidates, type)
        return _deliver(tables, out, overwrite)

    @survives_commits
    def neighbours(self, name: str, top: int = 10, *, type: str | None = None) -> list[dict[str, Any]]:
        """The entities whose vectors are nearest, by cosine similarity."""
        entity = int(self._stored.entities.ids([name])[0])
        return answers.neighbours(
            self._stored.scorer, self._stored.entities, entity, _positive("top", top), self._allowed(None, type)
        )

    @survives_commits
    def export(self, out: Place, *, relations: bool = False, overwrite: bool = False) -> int:
        """Write the entities' vectors, or the relations' parameters, by name. Gives how many.

        A run with a prior writes that too, beside the entities: `x.parquet` gets `x.prior.parquet`.
        """
        stored, target = self._stored, Location.of(out)
        if relations:
            return export.write_embeddings(export.relation_blocks(stored.scorer), stored.relations, target, overwrite)
        return export.write_entities(stored.scorer, stored.entities, stored.relation_list, target, overwrite)

    @contextmanager
    def _scorers(self, workers: int) -> Iterator[tuple[ScorerGroup, Buckets]]:
        """Scorers, and the buckets to read queries from. With workers, only they need the device."""
        if not workers:
            yield self._stored.scorer.alone, self._stored.scorer.buckets
            return
        config = place(
            self._stored.config.replace(
                {
                    "workers": workers,
                    "device": self._stored.device,
                    "threads": None,
                    "pool": None,
                    "pool_gpus": 0,
                    "kernels": "tuned",
                }
            )
        )
        attempt = Attempt(self._stored.folder, None, uuid.uuid4().hex[:12], owns_run=False)
        with open_worker_group(config, attempt) as worker_group:
            graph = self._stored.snapshot.graph
            worker_group.start(Job(graph, attempt, config.train, config.seed, bf16=False))
            buckets = Buckets(graph.folder, graph.edges, graph.sharding, attempt.open_working())
            yield scorers_of(worker_group, self._stored.snapshot.state), buckets

    def _classify(self, split: str, selection: Selection) -> dict[str, Any]:
        if not self._stored.manifest.triples["valid"]:
            raise UserError("thresholds are chosen on the valid split, which is empty; prepare the data with --valid")
        return classification.evaluate(
            self._stored.scorer,
            self._stored.dataset(),
            split,
            selection.relations,
            self._stored.relation_list,
            self._stored.entities,
        )

    def _answer(
        self, queries: Any, top: int, known: bool, candidates: NameList | None, type: str | None
    ) -> Iterator[pa.Table]:
        allowed = Filter(() if known else SPLITS, candidates=self._allowed(candidates, type), without_anchor=not known)
        return answers.answer(
            self._stored.scorer, self._stored.entities, self._stored.relations, queries, _positive("top", top), allowed
        )

    def _allowed(self, candidates: NameList | None, type: str | None) -> np.ndarray | None:
        source = candidates
        if isinstance(candidates, str | os.PathLike):
            from bigkge.data.tables import read_names

            candidates = read_names(candidates)
        with _naming(source):
            ids = None if candidates is None else np.unique(self._stored.entities.ids(candidates))
        if type is not None:
            ids = (
                self._stored.entities.of_type(type)
                if ids is None
                else np.intersect1d(ids, self._stored.entities.of_type(type))
            )
        if ids is not None and not len(ids):
            raise UserError("there are no candidates" + (f" of type {type}" if type else ""))
        return ids

    def _read_triples(self, source: Source, **reading: Any) -> Iterator[tuple[pa.Table, np.ndarray]]:
        from bigkge.data.tables import read_triples  # here, because it loads DuckDB

        for table in read_triples(source, **reading):
            with _naming(source):
                ids = self._triple_ids(table["head"], table["relation"], table["tail"])
            yield table, ids

    def _triple_ids(self, heads: Sequence[str], relations: Sequence[str], tails: Sequence[str]) -> np.ndarray:
        columns = (
            self._stored.entities.ids(heads),
            self._stored.relations.ids(relations),
            self._stored.entities.ids(tails),
        )
        if len(set(map(len, columns))) > 1:
            raise UserError(
                "there are {} heads, {} relations and {} tails; give as many of each".format(*map(len, columns))
            )
        return np.stack(columns, axis=1)


def parts_of(run: Run) -> StoredRun:
    """The parts behind a user's `Run`. They are no part of the public interface."""
    return run._stored


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    """Say which file a mistake is in."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}" if isinstance(source, str | os.PathLike) else str(error)) from None


def _deliver(tables: Iterator[pa.Table], out: Place | None, overwrite: bool) -> pa.Table | int:
    return pa.concat_tables(tables) if out is None else write_tables(tables, Location.of(out), overwrite=overwrite)


def _one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise UserError(f"{name} must be {' or '.join(filter(None, choices))}, not {value}")


def _positive(name: str, value: Any) -> Any:
    if value is not None and (not isinstance(value, int | np.integer) or value < 1):
        raise UserError(f"{name} must be a whole number of at least 1, not {value!r}")
    return value
