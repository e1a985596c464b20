"""Triples that are added to a dataset, and the new entities that they name."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.data.dataset import NAME_FILES, WEIGHT, Dataset
from bigkge.data.names import Names
from bigkge.data.nearest import listed, shown
from bigkge.data.readers.options import ReadOptions
from bigkge.data.sources import Source
from bigkge.data.tables import read_rows
from bigkge.data.writer import DatasetWriter
from bigkge.errors import UserError
from bigkge.location import Location

log = logging.getLogger("bigkge")

MOST_TRIPLES = 5_000_000


@dataclass(frozen=True)
class Addition:
    """Distinct triples of ids. The new entities' ids follow the dataset's."""

    triples: np.ndarray
    weights: np.ndarray | None  # where the dataset has them
    names: pa.Table  # of the new entities: `name`, with `type` and `label` where there are any
    rows: int  # that were read

    def only(self, kept: np.ndarray) -> "Addition":
        return replace(self, triples=self.triples[kept], weights=None if self.weights is None else self.weights[kept])

    def isolated(self, first_new: int) -> np.ndarray:
        """Which new entities no chain of the triples joins to an earlier one."""
        heads, tails = (self.triples[:, ::2].T - first_new).clip(min=-1)
        reached = np.append(np.zeros(len(self.names), bool), True)  # the last stands for all earlier entities
        while len(joining := np.flatnonzero(reached[heads] != reached[tails])):
            reached[heads[joining]] = reached[tails[joining]] = True
        return ~reached[:-1]


def read_addition(
    dataset: Dataset, entities: Names, source: Source, options: ReadOptions, labels: Source, usual_weight: float
) -> Addition:
    """`entities` are the dataset's. A triple that has no weight, where the dataset's do, gets `usual_weight`."""
    if options.weight and not dataset.weighted:
        raise UserError("--weight needs a run whose dataset has weights")
    tables = []
    for table in read_rows(source, options):
        tables.append(table)
        if sum(map(len, tables)) > MOST_TRIPLES:
            raise UserError(
                f"extend takes at most {MOST_TRIPLES:,} triples; prepare them with the old, and train with init="
            )
    table = pa.concat_tables(tables)
    try:
        relations = dataset.relation_names.ids(table["relation"])
    except UserError as error:
        raise UserError(
            f"{error}. A new relation needs training: prepare all the triples, and train with init="
        ) from None
    mentioned = pa.chunked_array([*table["head"].chunks, *table["tail"].chunks], pa.string())
    ids = entities.find_with_labels(mentioned)
    names = mentioned.filter(ids < 0).unique().sort()
    ids[ids < 0] = dataset.entities + pc.index_in(mentioned.filter(ids < 0), names).to_numpy()
    columns = {"name": names}
    if (types := entities.type_names()) != [None]:
        columns["type"] = _types_of(names, mentioned, table, types) if options.typed else _types_by_prefix(names, types)
    elif options.typed:
        raise UserError("the run's graph has no types; leave out --types and --type-separator")
    if labels is not None:
        given = pa.concat_tables(read_rows(labels, ReadOptions("labels", encoding=options.encoding)))
        columns["label"] = given["label"].take(pc.index_in(names, given["name"]))
    triples = np.stack([ids[: len(table)], relations, ids[len(table) :]], axis=1)
    weights = table[WEIGHT].to_numpy() if options.weight else np.full(len(triples), usual_weight, np.float32)
    # Of repeats, the largest weight is kept. A symmetric triple repeats its reverse.
    order, turned = (
        np.argsort(-weights, kind="stable"),
        np.isin(relations, dataset.symmetric) & (triples[:, 0] > triples[:, 2]),
    )
    firsts = np.unique(np.where(turned[:, None], triples[:, ::-1], triples)[order], axis=0, return_index=True)[1]
    return Addition(triples, weights if dataset.weighted else None, pa.table(columns), len(table)).only(order[firsts])


def _types_of(names: pa.Array, mentioned: pa.ChunkedArray, table: pa.Table, known: list[str | None]) -> pa.Array:
    types = pa.chunked_array([*table["head_type"].chunks, *table["tail_type"].chunks]).take(
        pc.index_in(names, mentioned)
    )
    if unknown := sorted(set(types.unique().to_pylist()) - set(known)):
        raise UserError(
            f"the type {shown(unknown[0])} is new, and needs training: prepare all the triples, and train with init="
        )
    return types


def _types_by_prefix(names: pa.Array, known: list[str | None]) -> pa.Array:
    """The types of names that begin with theirs, as every name in a graph with types does."""
    types, named = pa.nulls(len(names), pa.string()), sorted(filter(None, known), key=len)
    for name in named:
        is_separated = pc.invert(pc.utf8_is_alnum(pc.utf8_slice_codeunits(names, len(name), len(name) + 1)))
        types = pc.if_else(pc.and_(pc.starts_with(names, name), is_separated), name, types)
    if types.null_count:
        raise UserError(
            f"the new entity {shown(names.filter(types.is_null())[0].as_py())} begins with none of the graph's types "
            f"({listed(named)}); write it as type::name, or pass --types"
        )
    return types


def write_dataset(folder: Path, earlier: Dataset, entities: Names, addition: Addition) -> Dataset:
    """Write a dataset of an earlier one and an addition. Its unchanged files are links where they can be."""
    folder.mkdir()
    with closing(DatasetWriter(folder)) as writer:
        writer.begin_with(earlier)
        stored = next(entities.batches()).schema.names
        schema = pa.schema(
            [(c, pa.string()) for c in ("name", "type", "label") if c in stored or c in addition.names.column_names]
        )
        tables = chain(
            (pa.Table.from_batches([batch]) for batch in entities.batches()),
            [addition.names] if len(addition.names) else [],
        )
        padded = (
            pa.table({c: own[c] if c in own.column_names else pa.nulls(len(own), pa.string()) for c in schema.names})
            for own in tables
        )
        writer.write_names("entity", schema, padded)
        earlier.relation_names.location.link_to(Location.of(folder / NAME_FILES["relation"]))
        writer.names["relation"] = earlier.relations
        writer.add_part("train", addition.triples, addition.weights)
        writer.finish(earlier.symmetric, earlier.holdout_relations)
    return Dataset.open(Location.of(folder))
