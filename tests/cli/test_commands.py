"""What the commands print and write when all goes well."""

import csv
import io
import json
import re
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer

import bigkge
from bigkge.cli.app import app
from bigkge.cli.display import describe_answers, show
from tests.reference import content, names_of, write_triples

MEASURES = {"mrr", "mean_rank", "hits@1", "hits@3", "hits@10"}
QUICK = "model.dim=12", "train.epochs=2", "workers=0", "threads=1", "device=cpu"
COMMANDS = sorted(typer.main.get_command(app).commands)


@pytest.fixture(scope="module")
def run(train):
    return train(shards=3)


def as_json(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_whose_options_exist(command, name):
    text = " ".join(command(name, "--help").out.split())
    example = re.search(rf"Example: bigkge {name} (.*?)(Arguments|Options):", text)
    assert example
    assert all(option in text[example.end() :] for option in re.findall(r"--[a-z-]+", example[1]))


@pytest.mark.slow
def test_three_commands_lead_from_a_file_to_predictions(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BIGKGE_RUNS", raising=False)
    rows = (f"p{n % 37},likes,p{n % 41}\n" for n in range(400))
    (tmp_path / "edges.csv").write_text("head,relation,tail\n" + "".join(rows))
    assert as_json(command("prepare", "edges.csv", "--out", "graph", "--json"))["entities"] == 41
    trained = command("train", "data=graph", *QUICK)
    assert [line.split()[:2] for line in trained.err.splitlines() if "triples/s" in line] == [
        ["epoch", "1/2"],
        ["epoch", "2/2"],
    ]
    assert "\x1b" not in trained.err
    assert re.search(r"MRR.*\nall .*\nchance ", trained.out)
    lines = command("predict", "runs/complex-graph", "--head", "p1", "--top", 3).out.splitlines()
    expected = bigkge.load("runs/complex-graph").predict("p1", top=3)
    assert [line.split() for line in lines] == [[f"{found['score']:.4f}", found["name"]] for found in expected]


def test_train_and_evaluate_give_one_json_document(command, graph, tmp_path):
    trained = as_json(command("train", f"data={graph}", f"out={tmp_path / 'run'}", *QUICK, "--json"))
    evaluated = as_json(command("evaluate", tmp_path / "run", "--json"))
    assert evaluated.keys() >= MEASURES | {"split", "protocol", "queries"}
    assert evaluated.items() <= trained.items()
    assert trained == json.loads((tmp_path / "run" / "metrics.json").read_text())
    classified = as_json(command("evaluate", tmp_path / "run", "--classify", "--json"))
    assert classified.keys() >= {"accuracy", "auc_pr", "split", "protocol", "queries"}


def test_options_reach_the_run(command, run, tmp_path):
    loaded, candidates = bigkge.load(run), write_triples(tmp_path / "candidates.txt", [["e2"], ["e3"], ["e4"]])
    options = "--tail", "e1", "--relation", "r0", "--top", 2, "--known", "--candidates", candidates, "--json"
    expected = loaded.predict(None, "r0", "e1", 2, known=True, candidates=["e2", "e3", "e4"])
    assert as_json(command("predict", run, *options)) == expected
    assert [list(answer) for answer in expected] == [["name", "score"]] * 2
    assert as_json(command("neighbours", run, "e1", "--top", 2, "--json")) == loaded.neighbours("e1", 2)
    options = "--split", "valid", "--relation", "r0", "--relation", "r1", "--sample", 7, "--json"
    assert as_json(command("evaluate", run, *options)) == loaded.evaluate("valid", relations=["r0", "r1"], sample=7)


def test_evaluate_and_score_read_a_file_as_prepare_does(command, run, tmp_path):
    (tmp_path / "other.csv").write_text("à,de,type\ne2,e1,r0\n", encoding="cp1252")
    reading, loaded = ("--columns", "de", "type", "à", "--encoding", "cp1252"), bigkge.load(run)
    expected = loaded.evaluate(triples=write_triples(tmp_path / "plain.tsv", [("e1", "r0", "e2")]))
    assert as_json(command("evaluate", run, "--triples", tmp_path / "other.csv", *reading, "--json")) == expected
    command("score", run, tmp_path / "other.csv", *reading, "--out", tmp_path / "scores.parquet")
    assert pq.read_table(tmp_path / "scores.parquet")["score"].to_numpy() == loaded.score(["e1"], ["r0"], ["e2"])


def test_letters_that_the_terminal_lacks_are_spelled_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "latin-1", write_through=True))
    show([{"name": "Łódź", "score": 1}], False, describe_answers)
    assert sys.stdout.buffer.getvalue().decode("latin-1") == "1.0000  \\u0141ód\\u017a\n"


def test_results_for_a_person_hold_the_figures(command, run, graph):
    loaded = bigkge.load(run)
    text = command("evaluate", run, "--by-relation").out
    assert re.search(rf"\nr0 +{loaded.evaluate()['by_relation']['r0']['mrr']:.4f}", text)
    text = command("evaluate", run, "--classify", "--by-relation").out
    assert "drawn at random" in text
    assert f"{loaded.evaluate(classify=True)['accuracy']:.4f}" in text
    assert "150 entities" in command("plan", f"data={graph}", *QUICK).out


@pytest.mark.parametrize(
    "arguments",
    [
        "export {run} --out {here}/out.parquet",
        "export {run} --out {here}/out.npy",
        "export {run} --relations --out {here}/out.tsv",
        "score {run} {here}/triples.tsv --out {here}/out.tsv",
        "predict {run} --queries {here}/queries.tsv --out {here}/out.csv",
        "prepare {here}/triples.tsv --out {here}/out",
        "generate --entities 20 --triples 50 --out {here}/out",
    ],
)
def test_nothing_is_overwritten_unasked(command, run, tmp_path, arguments):
    write_triples(tmp_path / "triples.tsv", [("e1", "r0", "e2")])
    write_triples(tmp_path / "queries.tsv", [("e1", "r0", "?")])
    arguments = [word.format(run=run, here=tmp_path) for word in arguments.split()]
    assert command(*arguments).status == 0
    written = next(path for path in sorted(tmp_path.glob("out*")) + sorted(tmp_path.glob("out/*")) if path.is_file())
    original = written.read_bytes()
    written.write_bytes(original + b" ")
    before, refused = content(tmp_path), command(*arguments)
    assert (refused.status, "--overwrite" in refused.err, content(tmp_path) == before) == (2, True, True)
    assert command(*arguments, "--overwrite").status == 0
    assert written.read_bytes() == original


def test_the_names_beside_an_array_are_not_overwritten_either(command, run, tmp_path):
    (tmp_path / "out.names.tsv").write_text("mine")
    assert command("export", run, "--out", tmp_path / "out.npy").status == 2
    assert content(tmp_path) == {"out.names.tsv": b"mine"}


HOSTILE = ["<script>", "=1+1", "x'); DROP TABLE t;--", "\x1b[2Jred", "[bold]{0}%s", "\x9b31m", "\u202eevil", "007"]
STEERING = "[\x1b\x9b\u202e]"


def test_hostile_names_stay_text(command, train, tmp_path):
    rows = [{"head": h, "relation": r, "tail": t} for h in HOSTILE for t in HOSTILE for r in HOSTILE[1:4]]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "edges.parquet")
    run = train(data=tmp_path / "edges.parquet")
    assert sorted(names_of(run)) == sorted(HOSTILE)
    asked = "predict", run, "--head", HOSTILE[2], "--relation", HOSTILE[3], "--known"
    assert sorted(answer["name"] for answer in as_json(command(*asked, "--json"))) == sorted(HOSTILE)
    shown = command(*asked).out
    assert all(name in shown for name in (*HOSTILE[:3], r"\x1b[2Jred", "[bold]{0}%s", r"\u202eevil"))
    others = ("evaluate", run, "--split", "train", "--by-relation"), ("neighbours", run, "007")
    for outcome in (command(*arguments) for arguments in (*others, ("neighbours", run, "\x1b[2Jre"))):
        assert r"\x1b[2Jred" in outcome.out + outcome.err
        assert not re.search(STEERING, shown + outcome.out + outcome.err)
    command("score", run, tmp_path / "edges.parquet", "--out", tmp_path / "scores.csv")
    command("export", run, "--out", tmp_path / "vectors.csv")
    for name in ("scores.csv", "vectors.csv"):
        with (tmp_path / name).open(newline="", encoding="utf-8") as file:
            first_column = {row[0] for row in list(csv.reader(file))[1:]}
        assert first_column == set(HOSTILE) - {"=1+1"} | {"'=1+1"}
