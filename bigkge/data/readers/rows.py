"""Check the rows that any format yields, and account for those that are left out."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.data.dataset import NEGATIVES, TRIPLE, WEIGHT
from bigkge.data.nearest import shown
from bigkge.data.readers.columns import ChosenColumns
from bigkge.data.readers.numbers import as_float32, why_unreadable
from bigkge.data.readers.options import OTHER, TYPES, ReadOptions
from bigkge.errors import UserError

MAX_NAME = 1 << 16  # bytes
ONLY_RELATION = "edge"
WARNED_ROWS = 3

log = logging.getLogger("bigkge")


@dataclass
class Tally:
    """What became of the rows read so far. Headers count as neither passed nor dropped."""

    passed: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    ignored_columns: dict[str, None] = field(default_factory=dict)
    first_columns: ChosenColumns | None = None  # of the first file that had columns to choose from

    def chose(self, columns: ChosenColumns) -> None:
        """Record which of a file's columns are read."""
        self.first_columns = self.first_columns or columns
        self.ignored_columns |= dict.fromkeys(columns.ignored)

    def bad_row(self, problem: str, options: ReadOptions) -> None:
        """Count a row that can't be read, or stop at it."""
        if not options.skip_bad_rows:
            raise UserError(problem if options.skip_bad_rows is None else f"{problem}; pass --skip-bad-rows to go on")
        self.dropped["bad rows"] += 1
        if self.dropped["bad rows"] <= WARNED_ROWS:
            log.warning("%s; skipped", problem)


def usable_rows(table: pa.Table, numbers: Sequence[int], where: str, options: ReadOptions, tally: Tally) -> pa.Table:
    """The usable rows, with the columns of `options.kind`. A message names a row by `where` and its number."""
    lengths = {
        role: pc.binary_length(table[role]).fill_null(0).to_numpy()
        for role in table.column_names
        if role not in (*NEGATIVES, WEIGHT) and not role.startswith(OTHER)
    }
    keep = reduce(np.logical_or, (length > 0 for length in lengths.values()))
    tally.dropped["empty rows"] += int(len(keep) - keep.sum())
    problems = {
        f"has a {role} longer than the limit of {MAX_NAME:,} bytes": n > MAX_NAME for role, n in lengths.items()
    }
    required = {"triples": list(lengths), "queries": ["relation"], "labels": ["name"]}[options.kind]
    problems |= {f"has no {role.replace('_', ' ')}": lengths[role] == 0 for role in required if role in lengths}
    if options.kind == "queries":
        table = _mark_wanted(table)
        head, tail = (table[role].is_null().to_numpy() for role in ("head", "tail"))
        problems["has neither a head nor a tail; give one of them"] = head & tail
        problems["has both a head and a tail; leave the wanted one empty, or write ?"] = ~head & ~tail
    if options.type_separator:
        for side, role in zip(("head", "tail"), TYPES, strict=True):
            names = table[side].fill_null("")
            untyped = pc.find_substring(names, options.type_separator).to_numpy() <= 0
            problems[f"has a {side} with no type before a --type-separator {shown(options.type_separator)}"] = untyped
            parts = pc.split_pattern(names, options.type_separator, max_splits=1)
            table = table.append_column(role, pc.list_element(parts, 0))
    bad = keep & reduce(np.logical_or, problems.values())
    if WEIGHT in table.column_names:
        cells = table[WEIGHT]
        weights = as_float32(cells)
        bad |= keep & ~(np.isfinite(weights) & (weights >= 0))
        table = table.drop_columns(WEIGHT).append_column(WEIGHT, pa.array(np.abs(weights)))  # -0 becomes 0
    for row in np.flatnonzero(bad).tolist():
        problem = next((problem for problem, rows in problems.items() if rows[row]), None)
        tally.bad_row(f"{where} {numbers[row]} {problem or _weight_problem(cells[row].as_py(), weights[row])}", options)
    keep &= ~bad
    if options.kind == "labels":
        keep &= lengths["label"] > 0
    if not keep.all():
        table = table.filter(keep)
    tally.passed += len(table)
    return table.select(["name", "label"]) if options.kind == "labels" else _as_triples(table, options)


def _weight_problem(cell: object, weight: float) -> str:
    if cell is None or not str(cell).strip():
        return "has no weight"
    return f"has the weight {shown(str(cell))}, {'which is below 0' if weight < 0 else why_unreadable(cell)}"


def _mark_wanted(table: pa.Table) -> pa.Table:
    """Queries with null for the side that is empty, `?` or absent."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for role in ("head", "tail"):
        names = columns.get(role, pa.nulls(len(table), pa.string()))
        wanted = pc.is_in(pc.utf8_trim_whitespace(names), pa.array(["", "?"]))
        columns[role] = pc.if_else(wanted, None, names)
    return pa.table(columns)


def _as_triples(table: pa.Table, options: ReadOptions) -> pa.Table:
    columns = dict(zip(table.column_names, table.columns, strict=True))
    if "relation" not in columns:
        columns["relation"] = pa.repeat(ONLY_RELATION, len(table))
    if options.types:
        for side in ("head", "tail"):
            columns[side] = pc.binary_join_element_wise(columns[f"{side}_type"], columns[side], "::")
    roles = (*TRIPLE, *TYPES, WEIGHT, *NEGATIVES, *(role for role in columns if role.startswith(OTHER)))
    return pa.table({role: columns[role] for role in roles if role in columns})
