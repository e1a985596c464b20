"""The command that tries a machine or a cluster."""

import logging
import os
from typing import Annotated, Any

import typer

from bigkge.cli.display import Json, show, table
from bigkge.hardware import keep_freed_memory

Folder = Annotated[str | None, typer.Option(metavar="FOLDER", help="Where runs are to go; as for `train` by default.")]


def doctor(out: Folder = None, json: Json = False) -> None:
    """Try this machine, or each node and GPU of the running cluster. Paste the result into a bug report.

    Example: bigkge doctor --out /shared/runs
    """
    from bigkge.location import Location
    from bigkge.pipeline.doctor import doctor

    keep_freed_memory()
    log = logging.getLogger("bigkge")
    log.info("Trying the kernels and training a small graph. The first time, compiling them takes a minute or two.")
    log.setLevel(logging.ERROR)  # a warning would only repeat a finding
    result = doctor(Location.of(out or os.environ.get("BIGKGE_RUNS") or "runs"))
    show(result, json, _describe)
    if not result["ok"]:
        raise typer.Exit(1)


def _describe(result: dict[str, Any]) -> str:
    lines, findings = [], result["findings"]
    for where in dict.fromkeys(finding["where"] for finding in findings):
        own = (finding for finding in findings if finding["where"] == where)
        rows = [["", "ok" if finding["ok"] else "FAILED", finding["check"], finding["detail"]] for finding in own]
        lines += [where, table(rows, left=range(4))]
    failed = sum(not finding["ok"] for finding in findings)
    return "\n".join([*lines, f"{failed} of the {len(findings)} checks failed." if failed else "Everything works."])
