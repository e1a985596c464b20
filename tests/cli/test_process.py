"""What only a process of its own shows: the terminal, and what is imported."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

import bigkge

REPORTING_IMPORTS = """
import atexit, json, sys
from pathlib import Path
atexit.register(lambda: Path("modules.json").write_text(json.dumps(list(sys.modules))))
from bigkge.cli import main
main()
"""


def modules(folder):
    return set(json.loads((folder / "modules.json").read_text()))


@pytest.fixture(scope="module")
def on_terminal(graph, tmp_path_factory):
    """A training whose standard error is a terminal: its folder, its output, and what the terminal was sent."""
    folder, (ours, theirs) = tmp_path_factory.mktemp("terminal"), pty.openpty()
    settings = f"data={graph}", "out=run", "model.dim=12", "train.epochs=4", "workers=0", "threads=1", "eval.every=2"
    command, sent = [sys.executable, "-c", REPORTING_IMPORTS, "train", *settings, "--json"], b""
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with (
        (folder / "out").open("w") as out,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=theirs),
    ):
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other end has closed
            while piece := os.read(ours, 4096):
                sent += piece
    os.close(ours)
    return folder, (folder / "out").read_text(), sent.decode()


def test_a_terminal_gets_a_bar_that_ends_on_the_last_epochs_figures(on_terminal):
    folder, out, sent = on_terminal
    lines = re.split(r"[\r\n]+", re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", sent))
    last, loss = [line for line in lines if line.startswith("epoch ")][-1], bigkge.load(folder / "run").metrics["loss"]
    assert re.fullmatch(rf"epoch 4/4 +[━-]{{20}} +loss {loss:.4f} +[\d,]+ triples/s +0.0 s left *", last)
    assert sum(line.startswith("valid MRR") for line in lines) == 2
    assert sent.rindex("\x1b[?25h") > sent.rindex("\x1b[?25l")  # the cursor is back
    assert json.loads(out)["epochs"] == 4


def test_training_a_dataset_in_one_process_imports_neither_ray_nor_duckdb(on_terminal):
    assert modules(on_terminal[0]) & {"torch", "ray", "duckdb"} == {"torch"}


def test_help_imports_no_heavy_library(tmp_path):
    subprocess.run([sys.executable, "-c", REPORTING_IMPORTS, "--help"], cwd=tmp_path, check=True, capture_output=True)
    assert modules(tmp_path) & {"typer", "torch", "ray", "duckdb", "numba"} == {"typer"}
