"""The commands that train and plan runs. Each imports its own part, so that `--help` is quick."""

import logging
from typing import Annotated, Any

from typer import Argument

from bigkge.cli.display import Json, describe_duration, describe_metrics, show, table
from bigkge.hardware import keep_freed_memory

Settings = Annotated[
    list[str] | None, Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A YAML file, and settings that override it.")
]


def train(settings: Settings = None, json: Json = False) -> None:
    """Train, then evaluate. The same call resumes an unfinished run.

    Example: bigkge train data=graph out=run model.dim=128
    """
    from bigkge.cli.progress import progress
    from bigkge.config import read_arguments
    from bigkge.pipeline import train as pipeline

    keep_freed_memory()
    overrides = read_arguments(settings or [])
    with progress() as observer:
        metrics = pipeline.train(overrides, observer)
    logging.getLogger("bigkge").info("The run is in %s.", pipeline.run_folder(overrides))
    show(metrics, json, describe_metrics)


def plan(settings: Settings = None, json: Json = False) -> None:
    """Estimate a run's shards, memory, disk and time. Counts can stand in for data=.

    Example: bigkge plan entities=10000000 relations=100 triples=50000000 model.dim=128 memory=4GB
    """
    from bigkge.config import read_arguments
    from bigkge.pipeline import planning
    from bigkge.pipeline.model_size import in_units

    def describe_plan(plan: dict[str, Any]) -> str:
        on_gpu = f", and {in_units(plan['gpu_memory_bytes'])} on its GPU" if plan["gpu_memory_bytes"] else ""
        rows = [
            ["graph", "{entities:,} entities, {relations:,} relations, {triples:,} triples".format(**plan)],
            ["embeddings", in_units(plan["table_bytes"])],
            ["layout", "shards={shards} resident={resident} workers={workers}".format(**plan)],
            ["memory", f"{in_units(plan['memory_bytes'])} for each worker{on_gpu}"],
            ["disk", in_units(plan["disk_bytes"])],
            ["an epoch", f"{describe_duration(plan['epoch_seconds'])} on a machine like this one"],
            [f"{plan['epochs']} epochs", f"{describe_duration(plan['seconds'])}, without bucketing and evaluation"],
        ]
        return table(rows, left=(0, 1))

    keep_freed_memory()
    logging.getLogger("bigkge").setLevel(logging.WARNING)
    show(planning.plan(read_arguments(settings or [])), json, describe_plan)


COMMANDS = (train, plan)
