"""Draws docs/speed.png from what the benchmarks printed: python -m benchmarks.plot < figures.jsonl"""

import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

PLOT = Path(__file__).parent.parent / "docs" / "speed.png"


def main() -> None:
    rates = {}
    for figure in map(json.loads, sys.stdin):
        if found := re.fullmatch(r"(\w+) training, times (.+)", figure["measure"]):
            rates["{} against {}".format(*found.groups())] = figure["details"]
    plot = Figure(figsize=(8, 1.2 + 0.35 * len(rates)), layout="constrained")
    axes = plot.subplots()
    ours, theirs = ([rate[whose] for rate in rates.values()] for whose in ("ours", "theirs"))
    axes.hlines(list(rates), theirs, ours, color="lightgrey", zorder=0)
    axes.scatter(theirs, list(rates), color="grey", marker="s", label="The peer")
    axes.scatter(ours, list(rates), color="tab:blue", label="BigKGE")
    axes.set(xscale="log", xlabel="Training triples a second")
    axes.invert_yaxis()
    plot.legend(loc="outside upper right", ncols=2, frameon=False)
    plot.savefig(PLOT, dpi=100)


if __name__ == "__main__":
    main()
