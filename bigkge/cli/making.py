"""The commands that make datasets and runs. Each imports its own part, so that `--help` is quick."""

import logging
from typing import Annotated, Any

from typer import Argument, Option

from bigkge import api
from bigkge.cli.display import Columns, Encoding, Json, Overwrite, describe_duration, describe_metrics, show, table
from bigkge.data.summary import describe

Settings = Annotated[
    list[str] | None, Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A YAML file, and settings that override it.")
]
Out = Annotated[str, Option(metavar="DATASET", help="The folder to write.")]
Share = Annotated[float | None, Option(help="This split's share of the triples; 0.05 by default.")]


def prepare(
    source: Annotated[str, Argument(help="A file of triples, or a folder of train, valid and test files.")],
    out: Out,
    valid: Share = None,
    test: Share = None,
    columns: Columns = None,
    types: Annotated[
        tuple[str, str] | None, Option(metavar="HEAD_TYPE TAIL_TYPE", help="Two more columns; names become type::name.")
    ] = None,
    labels: Annotated[str | None, Option(metavar="FILE", help="Names with their readable labels.")] = None,
    encoding: Encoding = None,
    holdout_relations: Annotated[
        list[str] | None, Option(metavar="NAME", help="Draw valid and test from this relation alone. Repeat for more.")
    ] = None,
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Count and drop rows that can't be read.")] = False,
    seed: Annotated[int, Option(help="Of the split.")] = 0,
    memory: Annotated[str | None, Option(help="A budget, such as 2GB.")] = None,
    scratch: Annotated[str | None, Option(help="A local folder for working files.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Turn triples into a dataset.

    Example: bigkge prepare edges.csv --out graph --columns drug effect disease
    """
    reading: dict[str, Any] = {"columns": columns, "types": types, "labels": labels, "encoding": encoding}
    split: dict[str, Any] = {"valid": valid, "test": test, "holdout_relations": holdout_relations, "seed": seed}
    summary = api.prepare(
        source,
        out,
        **reading,
        **split,
        skip_bad_rows=skip_bad_rows,
        overwrite=overwrite,
        memory=memory,
        scratch=scratch,
    )
    show(summary, json, describe)


def generate(
    entities: Annotated[int, Option()],
    triples: Annotated[int, Option(help="In all three splits.")],
    out: Out,
    relations: int = 20,
    hub: Annotated[int, Option(help="Make one entity the head of this many triples.")] = 0,
    valid: Share = None,
    test: Share = None,
    seed: int = 0,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Make a seeded graph with structure to learn.

    Example: bigkge generate --entities 100000 --triples 1000000 --out graph
    """
    sizes = {"entities": entities, "triples": triples, "relations": relations, "hub": hub}
    show(api.generate(out, **sizes, valid=valid, test=test, seed=seed, overwrite=overwrite), json, describe)


def train(settings: Settings = None, json: Json = False) -> None:
    """Train, then evaluate. The same call resumes an unfinished run.

    Example: bigkge train data=graph out=run model.name=pairre model.dim=256 train.epochs=12
    """
    from bigkge import pipeline
    from bigkge.cli.progress import progress
    from bigkge.config import read_arguments

    given = read_arguments(settings or [])
    with progress() as observer:
        metrics = pipeline.train(given, observer)
    logging.getLogger("bigkge").info("The run is in %s.", pipeline.run_folder(given))
    show(metrics, json, describe_metrics)


def plan(settings: Settings = None, json: Json = False) -> None:
    """Estimate a run's shards, memory, disk and time. Counts can stand in for data=.

    Example: bigkge plan entities=10000000 relations=100 triples=50000000 model.dim=128 memory=4GB
    """
    from bigkge import planning
    from bigkge.config import read_arguments
    from bigkge.sizing import in_units

    def describe_plan(plan: dict[str, Any]) -> str:
        rows = [
            ["graph", "{entities:,} entities, {relations:,} relations, {triples:,} triples".format(**plan)],
            ["embeddings", in_units(plan["table_bytes"])],
            ["layout", "shards={shards} resident={resident} workers={workers}".format(**plan)],
            ["memory", f"{in_units(plan['memory_bytes'])} for each worker"],
            ["disk", in_units(plan["disk_bytes"])],
            ["an epoch", f"{describe_duration(plan['epoch_seconds'])} on a machine like this one"],
            [f"{plan['epochs']} epochs", f"{describe_duration(plan['seconds'])}, without bucketing and evaluation"],
        ]
        return table(rows, left=(0, 1))

    logging.getLogger("bigkge").setLevel(logging.WARNING)
    show(planning.plan(read_arguments(settings or [])), json, describe_plan)


COMMANDS = (prepare, generate, train, plan)
