"""Work out from a text file's first lines how it is laid out: its dialect, its header and its columns."""

import logging
from dataclasses import dataclass, replace

from bigkge.data.readers.columns import (
    SAMPLE_ROWS,
    ChosenColumns,
    Sample,
    by_header,
    by_position,
    match_header,
    with_others,
)
from bigkge.data.readers.compression import extension
from bigkge.data.readers.dialect import (
    COMMENT_MARKS,
    QUOTED_LINE,
    SEPARATORS,
    WITH_ATTRIBUTES,
    Dialect,
    Row,
    choose_dialect,
    first_lines,
    first_rows,
    is_comment,
    usual_width,
)
from bigkge.data.readers.first_row import is_marked_comment, is_unknown_header, recurs
from bigkge.data.readers.headers import Positions, key, known_header, usual_positions
from bigkge.data.readers.options import ReadOptions
from bigkge.data.readers.rows import Tally
from bigkge.errors import UserError
from bigkge.location import Location

HEADER_WITHIN = 30  # rows that are neither empty nor comments
QUOTED_BY_R = (Dialect("\t", quoted=True), Dialect(" ", quoted=True))  # only a header can show that these are meant

log = logging.getLogger("bigkge")


@dataclass(frozen=True)
class TextLayout:
    """All that is needed to read a text file's rows."""

    dialect: Dialect
    width: int
    positions: Positions
    header: list[str] | None
    first_data: int  # how many lines come before the data

    @property
    def repeated_header(self) -> list[str] | None:
        """The row that is left out wherever it comes again. A header of numbers may be a triple too."""
        return None if not self.header or "".join(self.header).isdigit() else self.header


def find_layout(location: Location, lines: list[str], options: ReadOptions, tally: Tally) -> TextLayout | None:
    """The layout that the first `lines` show, or None if they hold only empty rows and comments."""
    ending = extension(location)
    dialects = _candidates(location, ending, first_lines(lines))
    samples = {dialect: first_rows(lines, dialect) for dialect in dialects}
    if options.header is not False:
        tabbed = all("\t" in line for line in lines[:SAMPLE_ROWS] if line.strip())
        for dialect in [*dialects[:1], QUOTED_BY_R[0]] if tabbed else [*dialects, *QUOTED_BY_R]:
            rows = samples.get(dialect) or first_rows(lines, dialect)
            if (at := _find_header(location, dialect, rows, options)) is not None:
                return _under_header(location, dialect, rows[at:], options, tally)
    below_comments = {dialect: _below_comments(rows, lines) for dialect, rows in samples.items()}
    if not all(below_comments.values()):
        return None
    dialect = choose_dialect(location, ending, below_comments)
    return _by_order(location, dialect, samples[dialect], lines, options, tally)


def _candidates(location: Location, ending: str, top: list[str]) -> list[Dialect]:
    """The dialects that a file with these first lines may have, the one with tabs first."""
    if top and all(map(WITH_ATTRIBUTES.fullmatch, top)) and ending not in (".csv", ".tsv"):
        return [Dialect(" ", quoted=False, attributes=True)]
    wrapped = len(top) > 1 and all(map(QUOTED_LINE.fullmatch, top))
    wrapped &= any(all(separator in line for line in top) for separator in "\t,;|")
    if wrapped:
        log.warning("%s has each whole line in quotes, as a spreadsheet saves one column; they are dropped", location)
    return [
        Dialect(separator, quoted=separator in ",;|" or (ending == ".csv" and separator == "\t"), wrapped=wrapped)
        for separator in SEPARATORS
    ]


def _below_comments(rows: list[Row], lines: list[str]) -> list[Row]:
    first = next((at for at, (index, _) in enumerate(rows) if not is_comment(lines[index])), len(rows))
    return rows[first:]


def _columns_of(rows: list[Row], width: int) -> Sample:
    return [[cells[at] for _, cells in rows if len(cells) == width] for at in range(width)]


def _header_cells(rows: list[Row], dialect: Dialect) -> list[str]:
    """The first row's cells, placed over the columns of the rows below it."""
    cells = rows[0][1]
    if dialect.separator == " " and cells[0] in COMMENT_MARKS:
        return cells[1:]
    is_r_table = dialect in QUOTED_BY_R and len(rows) > 1 and usual_width(rows[1:]) == (len(cells) + 1, 1.0)
    return ["", *cells] if is_r_table and rows[1][1][0].isdigit() else cells  # R gives its row names no header


def _find_header(location: Location, dialect: Dialect, rows: list[Row], options: ReadOptions) -> int | None:
    """The place among `rows` of the one that names the columns, if there is one."""
    sought = ReadOptions(options.kind) if options.numbered else options
    above: list[Row] = []
    for at, (index, written) in enumerate(rows):
        if len(above) > HEADER_WITHIN:
            break
        commented = written[0].startswith(COMMENT_MARKS)
        if named := match_header(written, sought):
            cells, below = _header_cells(rows[at:], dialect), rows[at + 1 :]
            is_certain = bool(sought.columns) or options.kind == "labels" or _is_unmistakable(cells, options)
            is_triple = not is_certain and not options.header and _is_like_others(written, named, above + below)
            if not is_triple and _suits(cells, below, dialect, commented):
                if sought.columns or not _is_data(above, index, cells):
                    return at
                if len(named) < len(cells) or not is_certain:
                    return None
                raise UserError(
                    f"{location} line {index + 1} looks like a header, but what is above it looks like data; "
                    "delete the lines above it, or start the file with a header"
                )
        if not commented:
            above.append((index, written))
    return None


def _is_unmistakable(cells: list[str], options: ReadOptions) -> bool:
    """Whether a header has words that are never taken for names. Others, such as `gene1` or `h`, may be names."""
    keys = [key(cell) for cell in cells]
    roles, known = usual_positions(keys).keys(), known_header(keys)
    is_usual = {"head", "tail"} <= roles or (options.kind == "queries" and len(roles) > 1)
    return is_usual or (known is not None and len(known.head) > 1)


def _is_like_others(cells: list[str], named: Positions, rows: list[Row]) -> bool:
    """Whether a row such as `gene1 interaction gene2` has names like those of the other rows, if there are any."""
    others = [row for _, row in rows if row != cells]
    entities = [cells[at] for role, at in named.items() if role != "relation"]
    relation = [cells[at] for role, at in named.items() if role == "relation"]
    if all(len(name) == 1 for name in entities):
        return not others or recurs(entities + relation, others)
    return not others or (recurs(entities, others) and (not relation or recurs(relation, others)))


def _suits(cells: list[str], below: list[Row], dialect: Dialect, commented: bool) -> bool:
    """Whether a row with a header's words suits the rows below it. Prose, too, can hold "from" and "to"."""
    if dialect.separator == " " and any(mark in "".join(cells) for mark in ",;|"):
        return False
    if not below:
        return True
    if commented or dialect.separator == " ":
        return usual_width(below) == (len(cells), 1.0)
    return any(len(row) > 1 for _, row in below)


def _is_data(above: list[Row], header_index: int, header: list[str]) -> bool:
    """Whether rows above a header are as full as triples. One such row, set off by an empty line, is a title."""
    least = sum(map(bool, header))
    full = [index for index, cells in above if len(cells) == len(header) and sum(map(bool, cells)) >= least]
    return len(full) > 1 or header_index - 1 in full


def _under_header(
    location: Location, dialect: Dialect, rows: list[Row], options: ReadOptions, tally: Tally
) -> TextLayout:
    """The layout of `rows`, of which the first is the header."""
    index, cells = rows[0][0], _header_cells(rows, dialect)
    where, sample = f"{location} line {index + 1}", _columns_of(rows[1:], len(cells))
    by_name = not options.numbered and match_header(cells, options) is not None
    if by_name:
        positions = by_header(cells, sample, options, where)
    else:
        positions = by_position(cells, options, where, is_header=True)
    header = [cell.strip() for cell in cells]
    positions = with_others(positions, header, options)
    tally.chose(ChosenColumns(str(location), positions, header=header, by_name=by_name, sample=sample))
    return TextLayout(replace(dialect, padded=header != cells), len(cells), positions, header, first_data=index + 1)


def _by_order(
    location: Location, dialect: Dialect, sampled: list[Row], lines: list[str], options: ReadOptions, tally: Tally
) -> TextLayout:
    """The layout of a file in which no row names the columns."""
    rows = _below_preamble(location, dialect, _below_comments(sampled, lines), options)
    width, _ = usual_width(rows)
    first = next(at for at, (_, cells) in enumerate(rows) if len(cells) == width)
    index, cells = rows[first]
    where, above = f"{location} line {index + 1}", sampled[: len(sampled) - len(rows)]
    if options.header and above and _is_commented_header(above[-1], rows, dialect):
        return _under_header(location, dialect, [above[-1], *rows], options, tally)
    if options.header:  # a spreadsheet pads a title with empty cells
        first = next((at for at, (_, row) in enumerate(rows) if len(row) == width and sum(map(bool, row)) > 1), first)
    if is_unknown_header(rows[first][1], [row for _, row in rows[first + 1 :]], dialect, options, where):
        return _under_header(location, dialect, rows[first:], options, tally)
    used = max(at + 1 for _, row in rows for at, cell in enumerate(row[:width]) if cell)
    least = 2 if options.kind == "labels" else 3
    has_attributes = width == 3 and not options.columns and all(map(_ends_in_attributes, rows))
    positions = by_position(cells[: 2 if has_attributes else max(used, least)], options, where, is_header=False)
    if has_attributes and any(row[-1] != "{}" for _, row in rows):
        log.warning("%s: the edges' attributes are ignored; for relations or weights, write them as columns", location)
    if not dialect.quoted and all(cell[:1] == cell[-1:] == '"' for _, row in rows for cell in row):
        log.warning("%s quotes every name, and the quotes are kept; to drop them, give it the extension .csv", location)
    positions = with_others(positions, [f"column_{at + 1}" for at in range(0 if has_attributes else used)], options)
    tally.chose(ChosenColumns(str(location), positions, header=None, by_name=False, sample=_columns_of(rows, width)))
    return TextLayout(dialect, width, positions, header=None, first_data=rows[0][0])


def _below_preamble(location: Location, dialect: Dialect, rows: list[Row], options: ReadOptions) -> list[Row]:
    """The rows below comments such as `#word`, and below a count of the triples."""
    for _ in range(HEADER_WITHIN):
        (index, cells), below = rows[0], [row for _, row in rows[1:]]
        where = f"{location} line {index + 1}"
        if len(cells) == 1 and cells[0].strip().isdigit() and below and options.kind == "triples":
            if not options.columns and len(below[0]) == 3:
                raise UserError(
                    f"{where} is a count, as in OpenKE's files, whose order is head, tail, relation; pass "
                    "--columns 1 3 2 for that order, or --columns 1 2 3"
                )
        elif not (below and is_comment(" ".join(cells))) and not is_marked_comment(
            cells, below, dialect, options, where
        ):
            break
        rows = rows[1:]
    return rows


def _is_commented_header(comment: Row, rows: list[Row], dialect: Dialect) -> bool:
    """Whether `--header` means the last comment. Between spaces any prose may fit, so a row of words below it wins."""
    fits = len(_header_cells([comment, *rows], dialect)) == usual_width(rows)[0]
    return fits and (dialect.separator != " " or any(map(str.isdigit, "".join(rows[0][1]))))


def _ends_in_attributes(row: Row) -> bool:
    return WITH_ATTRIBUTES.fullmatch(f"head tail {row[1][-1]}") is not None
