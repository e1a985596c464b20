"""What the formats with named, typed columns share: choosing columns, and turning their values into names."""

from collections.abc import Sequence

import pyarrow as pa

from bigkge.data.dataset import NEGATIVES, WEIGHT
from bigkge.data.readers.columns import (
    SAMPLE_ROWS,
    ChosenColumns,
    Sample,
    by_header,
    by_position,
    match_header,
    with_others,
)
from bigkge.data.readers.headers import ROW_INDEX, UNNAMED, Positions
from bigkge.data.readers.numbers import is_numeric
from bigkge.data.readers.options import OTHER, ReadOptions
from bigkge.data.readers.rows import Tally, usable_rows
from bigkge.errors import UserError

BATCH_ROWS = 1 << 16
BATCH_ROWS_WITH_LISTS = 1 << 11


def batch_rows(positions: Positions) -> int:
    """How many rows of these columns to read at once."""
    return BATCH_ROWS_WITH_LISTS if NEGATIVES[0] in positions else BATCH_ROWS


def first_cells(values: pa.Array) -> list[str]:
    """A column's first values as text, or nothing where they have no such form."""
    try:
        return list(values[:SAMPLE_ROWS].cast(pa.string()).fill_null("").to_pylist())
    except (pa.ArrowException, UnicodeError):
        return []


def choose_columns(names: Sequence[str], sample: Sample, options: ReadOptions, where: str, tally: Tally) -> Positions:
    """Every role's place among named columns."""
    single = [at for at, name in enumerate(names) if name not in NEGATIVES and not ROW_INDEX.fullmatch(name.lower())]
    cells = [names[at] for at in single]
    by_name = match_header(cells, options) is not None or not (options.numbered or all(map(UNNAMED.fullmatch, cells)))
    if by_name:
        chosen = by_header(cells, [sample[at] for at in single], options, where)
        positions = {role: single[at] for role, at in chosen.items()}
    elif options.numbered:
        positions = by_position(names, options, where, is_header=True)
    else:
        positions = {role: single[at] for role, at in by_position(cells, options, where, is_header=True).items()}
    if options.negatives and (lists := [column for column in NEGATIVES if column in names]):
        if len(lists) == 1:
            raise UserError(f"{where} has {lists[0]} alone; it needs both {' and '.join(NEGATIVES)}, or neither")
        positions |= {column: names.index(column) for column in lists}
    positions = with_others(positions, names, options)
    tally.chose(ChosenColumns(where, positions, header=names, by_name=by_name, sample=sample))
    return positions


def rows_of_columns(
    columns: dict[str, pa.Array], start: int, where: str, options: ReadOptions, tally: Tally
) -> pa.Table:
    """The usable rows of typed columns, by role. `start` rows came before them."""
    converted = {}
    for role, values in columns.items():
        if role.startswith(OTHER) or (role == WEIGHT and is_numeric(values.type)):
            converted[role] = values
            continue
        try:
            converted[role] = as_names(values, f"{where}: the {role} column", lists=role in NEGATIVES)
        except UserError as error:
            if role != "relation" or options.kind != "triples":
                raise
            raise UserError(f"{error}; if the graph has no relations, pass --columns HEAD - TAIL") from None
    table = pa.table(converted)
    return usable_rows(table, range(start + 1, start + len(table) + 1), f"{where} row", options, tally)


def as_names(values: pa.Array, column: str, lists: bool = False) -> pa.Array:
    """A column's values as text, or as `lists` of text. A message calls it `column`."""
    try:
        if pa.types.is_floating(values.type):  # pandas makes floats of whole numbers once one is missing
            values = values.cast(pa.int64())
        return values.cast(pa.list_(pa.string()) if lists else pa.string())
    except pa.ArrowException as error:
        wanted = "lists of names" if lists else "text or whole numbers"
        raise UserError(f"{column} holds {values.type}, not {wanted} ({error})") from None
