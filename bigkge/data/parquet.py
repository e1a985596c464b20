"""Open parquet files for reading in bounded memory, and cut streams of tables to size."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from bigkge.errors import UserError
from bigkge.location import Location


@contextmanager
def open_parquet(location: Location, columns: Iterable[str] = ()) -> Iterator[pq.ParquetFile]:
    """Open a file that must have `columns`. Damage that the block runs into becomes a UserError."""
    try:
        with location.open() as stream:
            file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
            for column in columns:
                if column not in file.schema_arrow.names:
                    raise UserError(f"{location} has no column {column!r}")
            yield file
    except FileNotFoundError:
        raise UserError(f"{location} does not exist") from None
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise UserError(f"{location} can't be read as parquet: {str(error).strip()}") from None


def data_files(location: Location) -> list[Location]:
    """A file itself, or a folder's parts without the hidden files and markers that Spark leaves beside them."""
    if not location.is_folder():
        return [location]
    return [
        file
        for file in location.children(recursive=True)
        if not any(part.startswith(("_", ".")) for part in file.relative_to(location).split("/"))
    ]


def regroup(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """The same rows in tables of exactly `rows`, but for the last."""
    held: list[pa.Table] = []
    count = 0
    for table in tables:
        held.append(table)
        count += len(table)
        while count >= rows:
            joined = pa.concat_tables(held)
            yield joined.slice(0, rows)
            held, count = [joined.slice(rows)], count - rows
    if count:
        yield pa.concat_tables(held)
