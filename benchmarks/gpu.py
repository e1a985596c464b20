"""Training on one GPU at the defaults, beside plain torch. It needs no data, Ray or DuckDB."""

import argparse
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import bigkge

GOAL = 10_000_000  # triples a second for complex at d=100 on an H100
SECOND_STAGE = {"model.first_stage_epochs": 0}
CASES = [
    *(("complex", 100, more) for more in ({}, {"precision": "bf16"}, {"shards": 32, "resident": 8})),
    *((name, 240, {}) for name in ("complex", "hole", "transe", "pairre", "rot3de")),
    ("transparse", 100, SECOND_STAGE),
    ("gcrot3de", 240, SECOND_STAGE),
    ("parame", 200, {}),
]
QUERIES = 20_000


def rate(out: Path, settings: dict[str, object]) -> int:
    bigkge.train(settings, out=out, workers=0, eval={"every": 0}, train={"epochs": 2, "negatives": 256})
    last = bigkge.load(out).history[-1]
    return round(last["triples"] / last["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entities", type=int, default=200_000, help="of the generated graph")
    parser.add_argument("--triples", type=int, default=4_000_000)
    parser.add_argument("--device", default="cuda", help="cpu only checks that the benchmark runs")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    with TemporaryDirectory() as temporary:
        graph = Path(temporary, "graph")
        bigkge.generate(graph, entities=options.entities, relations=237, triples=options.triples)
        for number, (name, dim, more) in enumerate(CASES):
            case = {"model.name": name, "model.dim": dim} | more
            settings = case | {"data": graph, "device": options.device}
            rates = {
                k: rate(Path(temporary, f"{number}-{k}"), settings | {"kernels": k}) for k in ("tuned", "reference")
            }
            print(json.dumps(case | {"triples_per_second": rates} | ({} if number else {"goal": GOAL})), flush=True)
        started = time.perf_counter()
        ranked = bigkge.load(Path(temporary, "0-tuned"), device=options.device).evaluate(sample=QUERIES // 2)
        print(json.dumps({"ranked_queries_per_second": round(ranked["queries"] / (time.perf_counter() - started))}))


if __name__ == "__main__":
    main()
