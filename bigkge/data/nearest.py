"""Suggest the names that a mistyped one may have meant, among millions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher

import pyarrow as pa
import pyarrow.compute as pc

COMPARED = 120  # characters; comparing two names takes quadratic time
SHORTLIST = 20  # names of a batch that are compared in full
COMPARE_ALL_BELOW = 2000  # names in a batch


def shown(name: str) -> str:
    """A user's text as a message quotes it: short, and with its control characters spelled out."""
    return repr(name if len(name) <= COMPARED else name[:COMPARED] + "…")


def listed(names: Sequence[str], most: int = 20) -> str:
    """The first `most` names, quoted for a message."""
    return ", ".join(shown(str(name)) for name in names[:most]) + (", …" if len(names) > most else "")


def nearest(name: str, batches: Iterable[pa.RecordBatch], most: int = 3) -> list[str]:
    """The names that are most like `name`, or whose labels are, best first: quoted, and with their labels."""
    wanted = name.strip().lower()
    likeness: dict[str, float] = {}
    for batch in batches:
        for column in batch.schema.names:
            shortlist = pa.array(list(_shortlist(wanted, batch[column].drop_null())), batch[column].type)
            for row in batch.filter(pc.is_in(batch[column], shortlist))[:COMPARE_ALL_BELOW].to_pylist():
                described = shown(row["name"]) + (f" ({shown(row['label'])})" if row.get("label") else "")
                likeness[described] = max(likeness.get(described, 0), _likeness(wanted, row[column].lower()))
    best = sorted(likeness, key=lambda candidate: (-likeness[candidate], candidate))[:most]
    return [candidate for candidate in best if likeness[candidate] >= max(0.5, likeness[best[0]] - 0.1)]


def _likeness(wanted: str, candidate: str) -> float:
    if candidate.endswith((f"::{wanted}", f"/{wanted}", f"#{wanted}")):
        return 0.99
    return SequenceMatcher(None, wanted[-COMPARED:], candidate[-COMPARED:]).ratio()


def _shortlist(wanted: str, names: pa.Array) -> Iterator[str]:
    """The names that share the longest start or end with `wanted`, since one typo leaves one of the two intact."""
    if len(names) < COMPARE_ALL_BELOW:
        yield from names.to_pylist()
        return
    table = pa.table({"name": names, "lower": pc.utf8_lower(names)})
    sizes = range(1, min(len(wanted), COMPARED) + 1)
    starts, ends = [wanted[:size] for size in sizes], [wanted[-size:] for size in sizes]
    for sharing in (_narrow(table, pc.starts_with, starts), _narrow(table, pc.ends_with, [*ends, f"::{wanted}"])):
        sharing = _narrow(_narrow(sharing, pc.starts_with, starts), pc.ends_with, ends)
        gap = pc.abs(pc.subtract(pc.utf8_length(sharing["name"]), len(wanted)))
        yield from sharing["name"].take(pc.bottom_k_unstable(gap, SHORTLIST)).to_pylist()


def _narrow(table: pa.Table, matches: Callable[..., pa.Array], pieces: list[str]) -> pa.Table:
    """The rows that match the longest piece that any row matches. Each piece extends the one before."""
    low, high = 0, len(pieces)
    while low < high and len(table) > SHORTLIST:
        middle = (low + high) // 2
        mask = matches(table["lower"], pieces[middle])
        if pc.any(mask).as_py():
            table, low = table.filter(mask), middle + 1
        else:
            high = middle
    return table
