"""Decide which of a source's columns is the head, the relation, the tail and so on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from bigkge.data.dataset import TRIPLE
from bigkge.data.nearest import shown
from bigkge.errors import UserError

TYPES = ("head_type", "tail_type")
# Where a header has several of a role's names, the earliest here wins.
USUAL = {
    "head": ("head", "subject", "source", "src", "from", "lhs"),
    "relation": ("relation", "predicate", "type", "rel"),
    "tail": ("tail", "object", "target", "dst", "to", "rhs"),
}
USUAL_FOR_LABELS = {"name": ("id", "entity", "name"), "label": ("label", "name", "title")}
ROW_INDEX = re.compile(r"|unnamed: \d+|__index_level_\d+__")

Places = dict[str, int]


@dataclass(frozen=True)
class Request:
    """What a command wants from a source, and what the user said about it."""

    kind: Literal["triples", "queries", "labels"] = "triples"
    columns: Sequence[str] | None = None
    types: Sequence[str] | None = None
    encoding: str | None = None
    skip_bad_rows: bool | None = None  # None where the command has no such flag
    negatives: bool = False

    def __post_init__(self) -> None:
        if self.columns is not None and (isinstance(self.columns, str) or len(self.columns) not in (2, 3)):
            raise UserError(f"--columns takes the names of three columns, HEAD RELATION TAIL; got {self.columns!r}")
        if self.types is not None and (isinstance(self.types, str) or len(self.types) != 2):
            raise UserError(f"--types takes the names of two columns, HEAD_TYPE TAIL_TYPE; got {self.types!r}")
        if self.columns is not None and len(set(self.columns)) < len(self.columns):
            raise UserError(f"--columns names a column twice: {_listed(self.columns)}")

    @property
    def given(self) -> dict[str, str]:
        """The column that the user named for each role."""
        roles = TRIPLE if len(self.columns or ()) == 3 else ("head", "tail")
        named = [*zip(roles, self.columns or (), strict=False), *zip(TYPES, self.types or (), strict=False)]
        return {role: str(column) for role, column in named}

    @property
    def numbered(self) -> bool:
        """Whether the columns were given by position, counted from 1."""
        return bool(self.columns) and all(re.fullmatch(r"[1-9][0-9]{0,5}", name) for name in self.given.values())


def match_header(cells: Sequence[str], request: Request) -> Places | None:
    """The roles that a row names, if they are enough to make it the header."""
    plain = [_plain(cell) for cell in cells]
    places: Places = {}
    if request.columns:
        for role, name in request.given.items():
            if role in TRIPLE and (place := _place(cells, name)) is not None:
                places[role] = place
        return places if len(places) == len(request.columns) else None
    types = [_plain(str(name)) for name in request.types or ()]
    for role, names in (USUAL_FOR_LABELS if request.kind == "labels" else USUAL).items():
        free = [plain.index(name) for name in names if name in plain and name not in types]
        if free := [place for place in free if place not in places.values()]:
            places[role] = free[0]
    enough = {"head", "tail"} <= places.keys() if request.kind == "triples" else len(places) >= 2
    return places if enough else None


def by_header(cells: Sequence[str], request: Request, where: str) -> Places:
    """Every role's place under a header."""
    places = match_header(cells, request)
    if places is None:
        raise _no_such_columns(cells, request, where)
    for role, name in request.given.items():
        if role in TYPES:
            if (place := _place(cells, name)) is None:
                raise UserError(f"{where} has no column {shown(name)} for --types; it has {_listed(cells)}")
            places[role] = place
    plain = [_plain(cell) for cell in cells]
    for place in places.values():
        same = list(cells).count(cells[place]) if request.columns else plain.count(plain[place])
        if same > 1:
            raise UserError(f"{where} has {same} columns called {shown(cells[place])}; rename all but one")
    if request.kind == "labels" or request.columns or "relation" in places:
        return places
    others = [
        place
        for place, name in enumerate(plain)
        if place not in places.values() and name != "weight" and not ROW_INDEX.fullmatch(name)
    ]
    if len(others) > 1:
        raise UserError(
            f"{where}: the relation could be any of {_listed([cells[place] for place in others])}; "
            "name it `relation`, or pass --columns HEAD RELATION TAIL"
        )
    return {**places, "relation": others[0]} if others else places


def by_position(cells: Sequence[str], request: Request, where: str) -> Places:
    """Every role's place in rows like `cells`, with no header to go by."""
    if request.numbered:
        places = {role: int(number) - 1 for role, number in request.given.items()}
        if max(places.values()) >= len(cells):
            raise UserError(f"{where} has {len(cells)} columns, so it has no column {max(places.values()) + 1}")
        return places
    pair = {"triples": ("head", "tail"), "queries": ("head", "relation"), "labels": ("name", "label")}[request.kind]
    roles = pair if len(cells) == 2 or request.kind == "labels" else TRIPLE
    if request.given or len(cells) != len(roles):
        raise _no_such_columns(cells, request, where)
    return {role: place for place, role in enumerate(roles)}


def _no_such_columns(cells: Sequence[str], request: Request, where: str) -> UserError:
    if request.given:
        wanted = _listed(list(request.given.values()))
        return UserError(f"{where} has no header with the columns {wanted}; it has {_listed(cells)}")
    advice = {
        "triples": "pass --columns HEAD RELATION TAIL, as names or as positions from 1",
        "queries": "give it a header with head, relation and tail",
        "labels": "give it a header with name and label",
    }[request.kind]
    return UserError(f"{where}: can't tell which of the columns {_listed(cells)} to read; {advice}")


def _plain(cell: str) -> str:
    return cell.lstrip("#").strip().lower()


def _place(cells: Sequence[str], name: str) -> int | None:
    if name in cells:
        return cells.index(name)
    return next((place for place, cell in enumerate(cells) if _plain(cell) == _plain(name)), None)


def _listed(cells: Sequence[str]) -> str:
    return ", ".join(shown(str(cell)) for cell in cells[:20]) + (", …" if len(cells) > 20 else "")
