"""Read sources whose columns have names and types: parquet files, Arrow tables and DataFrames."""

import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from bigkge.data.columns import ROW_INDEX, Places, Request, by_header, by_position, match_header
from bigkge.data.dataset import NEGATIVES
from bigkge.data.nearest import shown
from bigkge.data.parquet import open_parquet
from bigkge.data.rows import Tally, checked
from bigkge.errors import UserError
from bigkge.location import Location

BATCH_ROWS = 1 << 16
BATCH_ROWS_WITH_LISTS = 1 << 11
UNNAMED = re.compile(r"(_c|f|column|col)?_?\d+")  # what libraries call the columns of a file with no header
INITIALS = (["h", "r", "t"], ["s", "p", "o"], ["s", "r", "o"])


def read_parquet(
    location: Location, partition: dict[str, str | None], request: Request, tally: Tally
) -> Iterator[pa.Table]:
    """`partition` has the columns that Spark keeps in the names of the folders above the file."""
    with open_parquet(location) as file:
        stored = file.schema_arrow.names
        names = stored + [name for name in partition if name not in stored]
        places = _choose(names, request, str(location), tally)
        wanted = sorted({names[place] for place in places.values() if place < len(stored)})
        start = 0
        for batch in file.iter_batches(_batch_rows(places), columns=wanted):
            columns = {
                role: batch[names[at]] if at < len(stored) else pa.repeat(partition[names[at]], len(batch))
                for role, at in places.items()
            }
            yield _as_text(columns, start, str(location), request, tally)
            start += len(batch)


def read_table(source: Any, request: Request, tally: Tally) -> Iterator[pa.Table]:
    """Read an Arrow table or a pandas DataFrame."""
    is_arrow = isinstance(source, pa.Table | pa.RecordBatch)
    where = "the table" if is_arrow else "the DataFrame"
    places = _choose(
        [str(name) for name in (source.schema.names if is_arrow else source.columns)], request, where, tally
    )
    rows = _batch_rows(places)
    for start in range(0, len(source), rows):
        columns = {
            role: source.column(at).slice(start, rows)
            if is_arrow
            else _from_pandas(source.iloc[start : start + rows, at])
            for role, at in places.items()
        }
        yield _as_text(columns, start, where, request, tally)


def _from_pandas(series: Any) -> pa.Array:
    try:
        mixed = series.dtype == object and series.name not in NEGATIVES and not series.map(_is_container).any()
        return pa.array(series.astype("string") if mixed else series, from_pandas=True)
    except (pa.ArrowException, UnicodeError, OverflowError) as error:
        raise UserError(f"the DataFrame's column {shown(str(series.name))} can't be read as names: {error}") from None


def _is_container(value: object) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes)


def _batch_rows(places: Places) -> int:
    return BATCH_ROWS_WITH_LISTS if NEGATIVES[0] in places else BATCH_ROWS


def _choose(names: list[str], request: Request, where: str, tally: Tally) -> Places:
    single = [at for at, name in enumerate(names) if name not in NEGATIVES and not ROW_INDEX.fullmatch(name.lower())]
    cells = [names[at] for at in single]
    nameless = all(UNNAMED.fullmatch(cell) for cell in cells) or [cell.lower() for cell in cells] in INITIALS
    if match_header(cells, request) is None and (nameless or request.numbered):
        chosen = by_position(names if request.numbered else cells, request, where)
        places = chosen if request.numbered else {role: single[at] for role, at in chosen.items()}
    else:
        places = {role: single[at] for role, at in by_header(cells, request, where).items()}
    if request.negatives and (lists := [column for column in NEGATIVES if column in names]):
        if len(lists) == 1:
            raise UserError(f"{where} has {lists[0]} alone; it needs both {' and '.join(NEGATIVES)}, or neither")
        places |= {column: names.index(column) for column in lists}
    ignored = [name or f"column {at + 1}" for at, name in enumerate(names) if at not in places.values()]
    tally.ignored_columns |= dict.fromkeys(ignored)
    return places


def _as_text(columns: dict[str, pa.Array], start: int, where: str, request: Request, tally: Tally) -> pa.Table:
    text = {}
    for role, values in columns.items():
        try:
            if pa.types.is_floating(values.type):  # pandas makes floats of whole numbers once one is missing
                values = values.cast(pa.int64())
            text[role] = values.cast(pa.list_(pa.string()) if role in NEGATIVES else pa.string())
        except pa.ArrowException as error:
            wanted = "lists of names" if role in NEGATIVES else "text or whole numbers"
            raise UserError(f"{where}: the {role} column holds {values.type}, not {wanted} ({error})") from None
    table = pa.table(text)
    return checked(table, range(start + 1, start + len(table) + 1), f"{where} row", request, tally)
