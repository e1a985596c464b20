"""Decide which of a source's columns is the head, the relation, the tail and so on."""

from collections.abc import Sequence
from dataclasses import dataclass

from bigkge.data.dataset import TRIPLE, WEIGHT
from bigkge.data.nearest import listed, shown
from bigkge.data.readers import headers
from bigkge.data.readers.headers import ROW_INDEX, Positions, key, plain
from bigkge.data.readers.options import OTHER, ReadOptions, is_position
from bigkge.errors import UserError

SAMPLE_ROWS = 200
Sample = Sequence[Sequence[str]]  # for each column, its cells in the first rows


@dataclass(frozen=True)
class ChosenColumns:
    """Which columns of a file were read, and what there was to go by."""

    where: str
    positions: Positions
    header: Sequence[str] | None
    by_name: bool  # whether the header's words chose the columns, and not their order
    sample: Sample

    @property
    def ignored(self) -> list[str]:
        """The names of the columns that have no role."""
        names = self.header or [""] * len(self.sample)
        return [name or f"column {at + 1}" for at, name in enumerate(names) if at not in self.positions.values()]


def with_others(positions: Positions, names: Sequence[str], options: ReadOptions) -> Positions:
    """The places of the roles and, where the options keep them, of the other columns that have a name."""
    kept = dict(positions)
    for place, name in enumerate(names if options.keeps_others else ()):
        if name and place not in positions.values():
            kept[OTHER + name if OTHER + name not in kept else f"{OTHER}{name}_{place + 1}"] = place
    return kept


def match_header(cells: Sequence[str], options: ReadOptions) -> Positions | None:
    """The roles that a row names, if they are enough to make it the header."""
    if options.columns:
        places = {role: _place(cells, name) for role, name in options.triple_columns.items()}
        positions = {role: place for role, place in places.items() if place is not None}
        return positions if len(positions) == len(places) else None
    keys = _free_keys(cells, options)
    positions = headers.label_positions(keys) if options.kind == "labels" else headers.triple_positions(keys)
    enough = {"head", "tail"} <= positions.keys() if options.kind == "triples" else len(positions) >= 2
    return positions if enough else None


def by_header(cells: Sequence[str], sample: Sample, options: ReadOptions, where: str) -> Positions:
    """Every role's place under a header."""
    positions = match_header(cells, options)
    if positions is None:
        raise _no_such_columns(cells, options, where)
    positions |= _extras(cells, options, where, is_header=True)
    _refuse_shared_weight(positions, where)
    names = list(cells) if options.columns else [plain(cell) for cell in cells]
    for place in positions.values():
        if (same := names.count(names[place])) > 1:
            raise UserError(f"{where} has {same} columns called {shown(cells[place])}; rename all but one")
    if options.kind == "labels" or options.columns:
        return positions
    others = [
        place
        for place, name in enumerate(names)
        if place not in positions.values() and name != WEIGHT and not ROW_INDEX.fullmatch(name)
    ]
    if "relation" not in positions:
        if headers.known_header([key(cell) for cell in cells]):
            return positions
    elif names[positions["relation"]] == "type" and _holds_directions(sample[positions["relation"]]):
        del positions["relation"]
        filled = [place for place in others if any(sample[place]) and names[place] not in headers.GEPHI_OTHERS]
        others = [place for name in headers.GEPHI_RELATIONS for place in filled if names[place] == name][:1] or filled
    else:
        return positions
    if len(others) > 1:
        raise UserError(
            f"{where}: the relation could be any of {listed([cells[place] for place in others])}; "
            "name it `relation`, or pass --columns HEAD RELATION TAIL, with - for the relation if there is none"
        )
    return {**positions, "relation": others[0]} if others else positions


def _free_keys(cells: Sequence[str], options: ReadOptions) -> list[str]:
    """The key of each column, or nothing for one that `--types` or `--weight` names."""
    taken = {plain(name) for name in options.extra_columns.values()}
    return ["" if plain(cell) in taken else key(cell) for cell in cells]


def _holds_directions(values: Sequence[str]) -> bool:
    return bool(values) and {value.strip().lower() for value in values} <= headers.GEPHI_DIRECTIONS


def by_position(cells: Sequence[str], options: ReadOptions, where: str, is_header: bool) -> Positions:
    """Every role's place by the order of the columns. `cells` is the first row, or a header in unknown words."""
    if options.columns and not options.numbered:
        raise _no_such_columns(cells, options, where)
    extras = _extras(cells, options, where, is_header)
    if options.numbered:
        positions = {role: _numbered(cells, number, where) for role, number in options.triple_columns.items()}
        _refuse_shared_weight(positions | extras, where)
        return positions | extras
    index = [place for place, cell in enumerate(cells) if is_header and ROW_INDEX.fullmatch(plain(cell))]
    free = [place for place in range(len(cells)) if place not in (*extras.values(), *index)]
    pair = {"triples": ("head", "tail"), "queries": ("head", "relation"), "labels": ("name", "label")}[options.kind]
    roles = pair if len(free) == 2 or options.kind == "labels" else TRIPLE
    if len(free) != len(roles):
        raise _no_such_columns(cells, options, where)
    return dict(zip(roles, free, strict=True)) | extras


def _extras(cells: Sequence[str], options: ReadOptions, where: str, is_header: bool) -> Positions:
    """The places of the types and the weight, by name or by number."""
    positions = {}
    for role, name in options.extra_columns.items():
        place = _place(cells, name) if is_header or not is_position(name) else None
        if place is None and not is_position(name):
            flag = "--weight" if role == WEIGHT else "--types"
            raise UserError(f"{where} has no column {shown(name)} for {flag}; it has {listed(cells)}")
        positions[role] = _numbered(cells, name, where) if place is None else place
    return positions


def _numbered(cells: Sequence[str], number: str, where: str) -> int:
    if int(number) > len(cells):
        raise UserError(f"{where} has {len(cells)} columns, so it has no column {number}")
    return int(number) - 1


def _refuse_shared_weight(positions: Positions, where: str) -> None:
    for role, place in positions.items():
        if role != WEIGHT and place == positions.get(WEIGHT):
            raise UserError(f"{where}: --weight names the column of the {role.replace('_', ' ')}; give it another")


def _no_such_columns(cells: Sequence[str], options: ReadOptions, where: str) -> UserError:
    if options.columns:
        wanted = listed(list(options.triple_columns.values()))
        return UserError(f"{where} has no header with the columns {wanted}; it has {listed(cells)}")
    advice = {
        "triples": "pass --columns HEAD RELATION TAIL, as names or as positions from 1, with - for no relation",
        "queries": "give it a header with head, relation and tail",
        "labels": "give it a header with name and label",
    }[options.kind]
    return UserError(f"{where}: can't tell which of the columns {listed(cells)} to read; {advice}")


def _place(cells: Sequence[str], name: str) -> int | None:
    if name in cells:
        return cells.index(name)
    return next((place for place, cell in enumerate(cells) if plain(cell) == plain(name)), None)
