"""Every model's defaults, on graphs that played no part in choosing them."""

from collections import Counter, defaultdict
from importlib.metadata import distribution
from pathlib import Path

import pyarrow as pa

import bigkge
from benchmarks.harness import Bench
from benchmarks.step_profile import MODELS
from bigkge.data.tables import read_triples


def popularity_mrr(folder: Path) -> float:
    """The filtered test MRR of ranking entities by how often they answer the relation in train."""
    queries = {}
    for split in ("train", "valid", "test"):
        table = pa.concat_tables(read_triples(next(folder.glob(f"{split}.txt*"))))
        triples = set(zip(*table.to_pydict().values(), strict=True))
        queries[split] = [query for h, r, t in triples for query in ((h, (r, "tail"), t), (t, (r, "head"), h))]
    counts, known = Counter((role, answer) for _, role, answer in queries["train"]), defaultdict(set)
    for anchor, role, answer in (query for own in queries.values() for query in own):
        known[anchor, role].add(answer)
    entities, total = {anchor for anchor, _ in known}, 0.0
    for anchor, role, answer in queries["test"]:
        leads = [counts[role, rival] - counts[role, answer] for rival in entities - known[anchor, role]]
        total += 1 / (1 + sum(lead > 0 for lead in leads) + leads.count(0) / 2)
    return total / len(queries["test"])


def untuned(bench: Bench) -> None:
    """Each model, given only its name, on Kinships (which comes with PyKEEN) and Sports."""
    kinships = Path(str(distribution("pykeen").locate_file("pykeen/datasets/kinships")))
    for source in (kinships, bench.data / "sports"):
        bigkge.prepare(source, graph := bench.work / f"untuned-{source.name}")
        floor = popularity_mrr(source)
        for name in MODELS:
            trained = bench.train(graph, f"model.name={name} workers=0")
            bench.record(f"{name}'s MRR on {source.name}", trained.result["mrr"], floor=floor, seconds=trained.seconds)


BENCHMARKS = (untuned,)
