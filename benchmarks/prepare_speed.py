"""Time `prepare` and measure its peak memory, at two sizes and beside PyTorch-BigGraph's importer.

Each measurement runs in a process of its own, on a TSV file of seeded triples in random order with skewed degrees.
The importer is timed on the file's first rows, since its rate is too low to wait for the whole.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkge.data.output import write_tables
from bigkge.location import Location

FLOOR, GOAL = 30, 50
RELATIONS = 200


def write_triples(path: Path, triples: int, entities: int) -> None:
    random = np.random.default_rng(0)

    def names(prefix: str, count: int, rows: int) -> pa.Array:
        ranks = (count * random.random(rows) ** 2).astype(np.int64)
        return pc.binary_join_element_wise(prefix, pa.array(ranks * 2654435761 % 2**32).cast(pa.string()), "")

    def part(rows: int) -> pa.Table:
        head, tail = names("/m/0", entities, rows), names("/m/0", entities, rows)
        return pa.table({"head": head, "relation": names("/relation/", RELATIONS, rows), "tail": tail})

    write_tables((part(min(1 << 20, triples - start)) for start in range(0, triples, 1 << 20)), Location.of(path))


def time_prepare(source: Path, memory: int) -> dict:
    from bigkge.data.prepare import prepare

    start, cpu = time.perf_counter(), time.process_time()
    summary = prepare(source, Location.of(source.with_suffix(".dataset")), memory=memory, scratch=source.parent)
    seconds = time.perf_counter() - start
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return {
        "triples": summary["rows"]["read"],
        "entities": summary["entities"],
        "seconds": round(seconds, 2),
        "cpu_seconds": round(time.process_time() - cpu, 2),
        "triples_per_second": round(summary["rows"]["read"] / seconds),
        "peak_bytes": int(peak) * 1024,
    }


def time_importer(source: Path, triples: int) -> dict:
    warnings.simplefilter("ignore")
    from torchbiggraph.config import EntitySchema, RelationSchema
    from torchbiggraph.converters.import_from_tsv import convert_input_data

    part = source.with_name("part.tsv")
    with source.open() as whole:
        lines = list(islice(whole, 1, triples + 1))
    part.write_text("".join(lines))
    start = time.perf_counter()
    with redirect_stdout(sys.stderr):
        convert_input_data(
            {"all": EntitySchema(num_partitions=1)},
            [RelationSchema(name="all", lhs="all", rhs="all")],
            str(source.with_name("importer-entities")),
            [str(source.with_name("importer-edges"))],
            [part],
            lhs_col=0,
            rhs_col=2,
            rel_col=1,
            dynamic_relations=True,
        )
    seconds = time.perf_counter() - start
    return {"triples": len(lines), "seconds": round(seconds, 2), "triples_per_second": round(len(lines) / seconds)}


def in_new_process(measure: Callable[..., dict], *arguments: object) -> dict:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triples", type=int, default=20_000_000, help="the full size; a tenth is timed too")
    parser.add_argument("--entities", type=int, default=2_000_000, help="names to draw from at the full size")
    parser.add_argument("--importer-triples", type=int, default=200_000, help="rows for PyTorch-BigGraph's importer")
    parser.add_argument("--memory", type=float, default=2.0, help="the budget of prepare, in GB")
    parser.add_argument("--scratch", type=Path, help="a folder for the files")
    options = parser.parse_args()
    memory = int(options.memory * 1e9)
    with TemporaryDirectory(dir=options.scratch) as folder:
        runs = {}
        for size, divisor in (("tenth", 10), ("full", 1)):
            source = Path(folder) / f"{size}.tsv"
            write_triples(source, options.triples // divisor, options.entities // divisor)
            runs[size] = in_new_process(time_prepare, source, memory)
        importer = in_new_process(time_importer, source, options.importer_triples)
    speedup = runs["full"]["triples_per_second"] / importer["triples_per_second"]
    within_memory = runs["full"]["peak_bytes"] <= memory
    result = {
        "cores": len(os.sched_getaffinity(0)),
        "prepare": runs["full"],
        "prepare_tenth": runs["tenth"],
        "importer": importer,
        "speedup": round(speedup, 1),
        "time_growth_at_ten_times": round(runs["full"]["seconds"] / runs["tenth"]["seconds"], 1),
        "within_memory": within_memory,
        "meets_floor": within_memory and speedup >= FLOOR,
        "meets_goal": within_memory and speedup >= GOAL,
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
