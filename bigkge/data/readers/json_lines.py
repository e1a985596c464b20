"""Read JSON Lines: on each line an object whose keys are the columns, or a list of cells."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from bigkge.data.readers.columnar import choose_columns
from bigkge.data.readers.columns import SAMPLE_ROWS
from bigkge.data.readers.compression import extension, open_bytes
from bigkge.data.readers.headers import Positions
from bigkge.data.readers.options import OTHER, ReadOptions
from bigkge.data.readers.rows import Tally, usable_rows
from bigkge.data.readers.text import MAX_LINE, open_text, split_lines
from bigkge.errors import UserError
from bigkge.location import Location

# A number stays as it is written, but for the .0 that pandas puts after ids once one is missing.
DECODER = json.JSONDecoder(parse_int=str, parse_float=lambda text: text.removesuffix(".0"), parse_constant=lambda _: "")
Record = dict[str, Any]


def read_json_lines(location: Location, options: ReadOptions, tally: Tally) -> Iterator[pa.Table]:
    """The usable rows of a file, a block at a time. The keys in the first rows are its columns."""
    _refuse_document(location, options)
    names: list[str] = []
    positions: Positions = {}
    with open_text(location, options.encoding) as file:
        for first, block in file.blocks():
            records = _records(location, first, block, options, tally)
            if not records:
                continue
            if not positions:
                top = list(records.values())[:SAMPLE_ROWS]
                names = list(dict.fromkeys(name for record in top for name in record))
                sample = [[str(record.get(name) or "") for record in top] for name in names]
                positions = choose_columns(names, sample, replace(options, negatives=False), str(location), tally)
            keys = {role: names[at] for role, at in positions.items()}
            for number, record in list(records.items()):
                if problem := _problem(record, keys):
                    tally.bad_row(f"{location} line {number} {problem}", options)
                    del records[number]
            columns = {
                role: pa.array([_cell(record.get(key)) for record in records.values()], pa.string())
                for role, key in keys.items()
            }
            yield usable_rows(pa.table(columns), list(records), f"{location} line", options, tally)


def _refuse_document(location: Location, options: ReadOptions) -> None:
    """Stop at a file that is one JSON value, spread over lines or with the whole graph nested in it."""
    with open_bytes(location) as stream:
        start = stream.read(MAX_LINE)
    if options.encoding or not start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"{", b"[")):
        return
    line, _, rest = start.strip().partition(b"\n")
    try:
        value = json.loads(line)
        cells = value.values() if isinstance(value, dict) else value
        is_document = not rest and sum(isinstance(cell, str | float) or type(cell) is int for cell in cells) < 2
    except UnicodeError:
        return
    except (ValueError, RecursionError):
        is_document = extension(location) == ".json" or line.strip().endswith((b"{", b"[", b","))
    if is_document:
        raise UserError(f"{location} is one JSON document, which is not read; save it as JSON Lines, a triple a line")


def _records(location: Location, first: int, block: str, options: ReadOptions, tally: Tally) -> dict[int, Record]:
    """A block's records by line. A list's keys are `column0`, `column1` and so on."""
    records = {}
    for number, line in enumerate(split_lines(block), first):
        if not line.strip():
            tally.dropped["empty rows"] += 1
            continue
        try:
            value = DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            tally.bad_row(f"{location} line {number} is not JSON ({getattr(error, 'msg', error)})", options)
            continue
        if isinstance(value, dict):
            records[number] = value
        elif isinstance(value, list):
            records[number] = {f"column{at}": cell for at, cell in enumerate(value)}
        else:
            tally.bad_row(f"{location} line {number} is neither an object nor a list", options)
    return records


def _problem(record: Record, keys: dict[str, str]) -> str | None:
    """Why a record's values can't be cells, if they can't."""
    if not any(key in record for key in keys.values()):
        return f"has no {next(iter(keys))}"
    for role, key in keys.items():
        value = record.get(key)
        if isinstance(value, dict | list) and not role.startswith(OTHER):
            return f"has a list or an object as its {role}, and not text"
        if isinstance(value, str) and not value.isascii() and value.encode(errors="replace").decode() != value:
            return f"has half of a surrogate pair in its {role}"
    return None


def _cell(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)
