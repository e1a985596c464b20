"""Streams embeddings out by name, in id order."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from bigkge.data.names import Names
from bigkge.data.output import ENDINGS, write_tables
from bigkge.errors import UserError
from bigkge.inference.scorer import Scorer
from bigkge.inference.sources import embed_in_place
from bigkge.location import Location
from bigkge.location.outputs import check_file, new_file
from bigkge.models.base import Side

log = logging.getLogger("bigkge")

BLOCK_BYTES = 16 << 20
PRIOR_ROWS = 1 << 17  # written at once


def entity_blocks(scorer: Scorer) -> Iterator[np.ndarray]:
    """Consecutive entities' vectors, as the model scores them. Consecutive ids share a row across the shards."""
    snapshot, sharding = scorer.snapshot, scorer.sharding
    for shard in scorer.shards:
        snapshot.shard(shard)  # checks it
    step = max(1, BLOCK_BYTES // (sharding.shards * scorer.model.dim * 4))
    for row in range(0, sharding.rows, step):
        first = row * sharding.shards
        block = np.empty((min(step * sharding.shards, sharding.entities - first), scorer.model.dim), np.float32)
        for shard in range(sharding.shards):
            part = snapshot.shard_rows(shard, slice(row, row + step))
            block[sharding.ids_at(shard, row + np.arange(len(part))) - first] = part
        yield embed_in_place(scorer.model, block, scorer.device)


def relation_blocks(scorer: Scorer) -> Iterator[np.ndarray]:
    """Each relation's parameters, followed by its reciprocal's where there is one."""
    model, count, start, step = scorer.model, len(scorer.snapshot.graph.relations), 0, 1
    while start < count:
        ids = torch.arange(start, min(start + step, count), device=scorer.device)
        directions = [ids, ids + count] if model.settings.reciprocal else [ids]
        block = torch.cat([model.relation_vectors(relation) for relation in directions], dim=1).cpu().numpy()
        if not block.size:
            raise UserError(f"{model.settings.name} has no parameters with a row for each relation to export")
        yield block
        start, step = start + step, max(1, BLOCK_BYTES // block[0].nbytes)


def prior_tables(scorer: Scorer, entities: Names, relations: Sequence[str]) -> Iterator[pa.Table]:
    """The prior as rows, each saying what is added to the model's score of the answers that it `applies_to`.

    The first row that fits an answer holds: `anchor`, for the query's own entity; `entity`, by name; `type`; `other`.
    """
    relation_names, types = pa.array(relations, pa.string()), entities.type_names()

    def table(side: Side, applies_to: str, relation: Tensor, names: Any, score: Callable[[Tensor], Tensor]) -> pa.Table:
        flags = torch.zeros_like(relation, dtype=torch.bool)
        return pa.table(
            {
                "relation": relation_names.take(relation.cpu().numpy()),
                "side": pa.repeat(side, len(relation)),
                "applies_to": pa.repeat(applies_to, len(relation)),
                "name": pa.repeat(pa.scalar(None, pa.string()), len(relation)) if names is None else names,
                "prior": score(flags).cpu().numpy(),
                "prior_in_train": score(~flags).cpu().numpy(),
            }
        )

    every = torch.arange(len(relations), device=scorer.device)
    for side, prior in scorer.priors.items():
        yield table(side, "anchor", every, None, partial(prior.scores_of_loops, every))
        for shard in scorer.shards:
            counts = scorer.source.answer_counts(shard, side)
            for piece in zip(*(_pieces(column) for column in counts.entries()), strict=True):
                rows, relation, how_often = map(scorer.tensor, piece)
                names = entities.rows(scorer.sharding.ids_at(shard, piece[0]))["name"].cast(pa.string())
                yield table(
                    side,
                    "entity",
                    relation,
                    names,
                    partial(prior.scores, how_often.float(), relation, counts.types[rows]),
                )
        kept_apart = prior.expected.shape[1]  # the last of these stands for all the rarer types too
        for number, name in enumerate(types[:kept_apart]):
            unseen = partial(
                prior.scores, torch.zeros(len(every), device=scorer.device), every, torch.full_like(every, number)
            )
            if name is None or (number == kept_apart - 1 and kept_apart < len(types)):
                yield table(side, "other", every, None, unseen)
            else:
                yield table(side, "type", every, pa.repeat(name, len(every)), unseen)


def _pieces(column: np.ndarray) -> list[np.ndarray]:
    return [column[start : start + PRIOR_ROWS] for start in range(0, len(column), PRIOR_ROWS)]


def write_entities(scorer: Scorer, entities: Names, relations: Sequence[str], out: Location, overwrite: bool) -> int:
    """Write the entities' vectors, and any prior in a file beside them. Gives how many vectors."""
    ending = next((ending for ending in (*ENDINGS, ".npy") if out.name.lower().endswith(ending)), None)
    if not (scorer.priors and ending):
        return write_embeddings(entity_blocks(scorer), entities, out, overwrite)
    # Each format has a name of its own for it, so that one run can be exported to several under one stem.
    name = f"{out.name}.prior.tsv" if ending == ".npy" else f"{out.name[: -len(ending)]}.prior{ending}"
    beside = out.parent / name
    check_file(out, overwrite)
    check_file(beside, overwrite)
    written = write_embeddings(entity_blocks(scorer), entities, out, overwrite)
    write_tables(prior_tables(scorer, entities, relations), beside, overwrite=overwrite)
    log.info("The prior is in %s. A score is the model's plus the prior; the vectors alone rank badly.", beside)
    return written


def write_embeddings(blocks: Iterable[np.ndarray], names: Names, out: Location, overwrite: bool) -> int:
    """Write vectors by name: as parquet, TSV or CSV; or as `.npy`, with the names in a file beside it."""
    if out.name.lower().endswith(".npy"):
        return _write_npy(blocks, names, out, overwrite)

    if not out.name.lower().endswith(ENDINGS):
        raise UserError(f"can't tell a format from the name {out}; end it with {', '.join(ENDINGS)} or .npy")

    def tables() -> Iterator[pa.Table]:
        done = 0
        for block in blocks:
            vectors = pa.FixedSizeListArray.from_arrays(pa.array(block.reshape(-1)), block.shape[1])
            yield names.rows(np.arange(done, done + len(block))).append_column("embedding", vectors)
            done += len(block)

    return write_tables(tables(), out, overwrite=overwrite)


def _write_npy(blocks: Iterable[np.ndarray], names: Names, out: Location, overwrite: bool) -> int:
    beside = out.parent / f"{out.name[: -len('.npy')]}.names.tsv"
    check_file(beside, overwrite)
    with new_file(out, overwrite) as path:
        with path.open("wb") as file:
            for block in blocks:
                if not file.tell():
                    header = {"descr": block.dtype.str, "fortran_order": False, "shape": (len(names), block.shape[1])}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(block.data)
        tables = (pa.Table.from_batches([batch]).drop_columns("id") for batch in names.batches())
        return write_tables(tables, beside, overwrite=overwrite)
