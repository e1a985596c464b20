"""Refined answers and the audit, on runs with no settings."""

from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow as pa
from scipy.stats import mannwhitneyu

import bigkge
from benchmarks.harness import Bench
from benchmarks.real_graphs import genes_graph, genes_sides
from bigkge.data.tables import read_triples

CORRUPTED_SHARE = 0.01
DRAWN = 8000
SEEDS = (0, 1)


def refined(bench: Bench) -> None:
    """Test MRR and calibration on FB15k-237 and WN18RR."""
    for name, floor in (("fb15k-237", 0.385), ("wn18rr", 0.52)):
        for seed in SEEDS:
            trained = bench.train(bench.graph(name), f"seed={seed}", keep=True)
            seconds = bench.command("refine", trained.folder).seconds
            result = bench.command("evaluate", trained.folder, "--refined").result
            bench.record(
                f"{name} with seed={seed}: refined MRR",
                result["mrr"],
                floor=floor,
                plain=trained.result["mrr"],
                seconds=seconds,
            )
            bench.record(f"{name} with seed={seed}: calibration error", result["calibration_error"], ceiling=0.03)


def refined_genes(bench: Bench) -> None:
    """On human-genes: the gain in the mean over relations and sides, and the time against `train`'s."""
    trained = bench.train(genes_graph(bench), "", keep=True)
    done = bench.command("refine", trained.folder)
    plain, better = (
        mean(row["mrr"] for row in genes_sides(bench, trained.folder, on).values()) for on in (False, True)
    )
    bench.record("human-genes: refined MRR, times plain", better / plain, floor=1.15, plain=plain, refined=better)
    details = {"refine": done.seconds, "train": trained.seconds, "peak": done.peak}
    bench.record("human-genes: time of refine, times train's", done.seconds / trained.seconds, ceiling=1, **details)


def _splits(bench: Bench, name: str) -> dict[str, list[tuple[str, ...]]]:
    paths = {split: next((bench.data / name).glob(f"{split}.*")) for split in ("train", "valid", "test")}
    tables = {split: pa.concat_tables(read_triples(path)) for split, path in paths.items()}
    return {split: list(zip(*table.to_pydict().values(), strict=True)) for split, table in tables.items()}


def _write(folder: Path, **splits: list[tuple[str, ...]]) -> Path:
    folder.mkdir()
    for split, triples in splits.items():
        (folder / f"{split}.tsv").write_text("".join("\t".join(triple) + "\n" for triple in triples))
    return folder


def linked(bench: Bench) -> None:
    """FB15k-237 with its own valid split, which has no linked pair, tested on triples drawn from train, which do."""
    splits = _splits(bench, "fb15k-237")
    train = [splits["train"][row] for row in np.random.default_rng(1).permutation(len(splits["train"]))]
    source = _write(bench.work / "linked", train=train[DRAWN:], valid=splits["valid"], test=train[:DRAWN])
    trained = bench.train(source, "", keep=True)
    bench.command("refine", trained.folder)
    result = bench.command("evaluate", trained.folder, "--refined").result
    plain, error = trained.result["mrr"], result["calibration_error"]
    bench.record("triples drawn from train: refined MRR", result["mrr"], floor=plain, calibration_error=error)


def audit(bench: Bench) -> None:
    """One training triple in a hundred gets another head or tail: that of a random triple of its relation."""
    for name, seed in ((name, seed) for name in ("codex-s", "fb15k-237") for seed in SEEDS):
        random, splits = np.random.default_rng(seed), _splits(bench, name)
        train, true, wrong = list(splits["train"]), {triple for own in splits.values() for triple in own}, set()
        relations = np.unique([relation for _, relation, _ in train], return_inverse=True)[1]
        for row in random.permutation(len(train)):
            (head, relation, tail), donor = (
                train[row],
                splits["train"][random.choice(np.flatnonzero(relations == relations[row]))],
            )
            if (
                triple := (donor[0], relation, tail) if random.random() < 0.5 else (head, relation, donor[2])
            ) not in true:
                train[row] = triple
                wrong.add(triple)
            if len(wrong) >= CORRUPTED_SHARE * len(train):
                break
        source = _write(bench.work / f"{name}-{seed}-corrupted", train=train, valid=splits["valid"])
        # The audit doesn't use the embedding, so a brief run will do.
        run = bigkge.load(bench.train(source, "model.dim=16 train.epochs=1 eval.every=0", keep=True).folder)
        run.refine()
        rows = run.audit(len(train))
        scores, is_wrong = (
            np.array([row["score"] for row in rows]),
            np.array([(row["head"], row["relation"], row["tail"]) in wrong for row in rows]),
        )
        auc = mannwhitneyu(scores[~is_wrong], scores[is_wrong]).statistic / is_wrong.sum() / (~is_wrong).sum()
        bench.record(
            f"{name} with seed={seed}: the audit's AUC", auc, floor=0.85, wrong_in_first_100=int(is_wrong[:100].sum())
        )


BENCHMARKS = (refined, linked, refined_genes, audit)
