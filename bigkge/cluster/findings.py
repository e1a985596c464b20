"""What `bigkge doctor` finds. A check that fails is a finding too, and the others go on."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from bigkge.errors import BigKGEError
from bigkge.location import Location

Finding = dict[str, Any]  # `where`, `check`, `ok` and `detail`, with any figures
LONGEST_DETAIL = 600  # characters


def attempt(where: str, name: str, check: Callable[[], str | dict[str, Any]]) -> Finding:
    """The finding of a check that gives its detail, or raises."""
    try:
        ok, found = True, check()
    except Exception as error:  # a broken installation can raise anything
        text = str(error) if isinstance(error, BigKGEError) else f"{type(error).__name__}: {error}"
        ok, found = False, " ".join(text.split())[:LONGEST_DETAIL]
    return {"where": where, "check": name, "ok": ok} | (found if isinstance(found, dict) else {"detail": found})


@contextmanager
def probe_file(folder: Location) -> Iterator[Location]:
    """An empty file in a folder, for a while. A folder that was made for it goes with it."""
    probe, is_new = folder / f".{uuid.uuid4().hex[:8]}.partial.probe", not folder.exists()
    probe.write_text("")
    try:
        yield probe
    finally:
        probe.delete()
        if is_new:
            folder.delete_if_empty()
