"""When a tuned kernel can't be built, or fails its check: one warning, and the reference's result in its place."""

import logging
import re
import threading

log = logging.getLogger("bigkge")

LONGEST_CAUSE = 200  # characters of a compiler's message that are shown
COLOUR = r"\x1b\[[0-9;]*m"  # which numba puts in its messages

_lock = threading.Lock()
_first_failure: str | None = None


class BuildError(Exception):
    """A tuned kernel could not be imported or compiled. It has changed none of its arguments."""

    @staticmethod
    def of(kernel: str, cause: Exception) -> "BuildError":
        words = " ".join(re.sub(COLOUR, "", str(cause)).split())
        return BuildError(f"{kernel}: {type(cause).__name__}: {words[:LONGEST_CAUSE]}")


def report_build_failure(failure: str) -> None:
    """Warn that a tuned kernel can't be used, here or in a worker. Only a process's first failure is shown."""
    global _first_failure
    with _lock:
        if _first_failure is not None:
            return
        _first_failure = failure
    log.warning(
        "a tuned kernel can't be used (%s), so plain torch is used, which is slower; "
        "kernels=reference or BIGKGE_KERNELS=reference does that without this warning",
        failure,
    )


def build_failure() -> str | None:
    """The first failure that was reported in this process, if any."""
    return _first_failure
