"""Rules in words, and an answer's strongest rules with the training triples that satisfy them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigkge.data.names import Names
from bigkge.evidence.walker import OpenWalker
from bigkge.kernels import walks
from bigkge.kernels.walks import ENTITY_BITS, ENTITY_MASK

MOST_RULES = 3  # for each answer
ANSWERS_AT_ONCE = 128


def _atom(direction: int, ends: Sequence[str], relations: Sequence[str]) -> list[str]:
    """The triple that an edge follows from the first of `ends` to the second."""
    return [ends[0], relations[direction // 2], ends[1]][:: -1 if direction % 2 else 1]


def _written(head: list[str], body: list[list[str]]) -> str:
    return " if ".join(" and ".join(f"{relation}({a}, {b})" for a, relation, b in atoms) for atoms in ([head], body))


def path_rule(direction: int, body: Sequence[int], relations: Sequence[str]) -> str:
    """A path rule in words, always from its head X to its tail Y."""
    if direction % 2:
        direction, body = direction ^ 1, [step ^ 1 for step in reversed(body)]
    variables = ["X", *"ABC"[: len(body) - 1], "Y"]
    atoms = [_atom(step, variables[place:], relations) for place, step in enumerate(body)]
    return _written(_atom(direction, ["X", "Y"], relations), atoms)


def explain(
    walker: OpenWalker, entities: Names, relations: Sequence[str], anchor: int, direction: int, answers: np.ndarray
) -> list[list[dict[str, Any]]]:
    """The evidence for each of a query's answers, the most confident first."""
    chosen: list[dict[tuple[int, ...], list[int]]] = [{} for _ in answers]
    for start in range(0, len(answers), ANSWERS_AT_ONCE):
        records = walker.paths(anchor, direction, answers[start : start + ANSWERS_AT_ONCE])
        for record in records[np.argsort(-records[:, walks.CONFIDENCE_BITS], kind="stable")].tolist():
            own, path = chosen[start + record[walks.CANDIDATE]], record[walks.PATH :]
            if len(own) < MOST_RULES:
                constant = {walks.SHARED_EDGE: path[0], walks.SHARED_ANSWER: path[0], walks.MIRROR: path[1]}
                own.setdefault((constant.get(record[walks.KIND], -1), *(edge >> ENTITY_BITS for edge in path)), record)
    edges = (edge for own in chosen for record in own.values() for edge in record[walks.PATH :] if edge >= 0)
    ids = sorted({anchor, *(edge & ENTITY_MASK for edge in edges)})
    rows = dict(zip(ids, entities.rows(np.array(ids)).to_pylist(), strict=True))
    return [[_described(record, anchor, direction, rows, relations) for record in own.values()] for own in chosen]


def _described(
    record: list[int], anchor: int, direction: int, rows: dict[int, dict[str, Any]], relations: Sequence[str]
) -> dict[str, Any]:
    path = [edge for edge in record[walks.PATH :] if edge >= 0]
    steps, visited = (
        [edge >> ENTITY_BITS for edge in path],
        [rows[anchor], *(rows[edge & ENTITY_MASK] for edge in path)],
    )
    names = [row["name"] for row in visited]
    if record[walks.KIND] == walks.MIRROR:
        rule = _written(_atom(direction, [names[0], "X"], relations), [_atom(steps[1], ["X", names[2]], relations)])
    elif record[walks.KIND] >= walks.LONGEST:
        rule = _written(_atom(direction, ["X", names[-1]], relations), [_atom(steps[0], ["X", names[1]], relations)])
    else:
        rule = path_rule(direction, steps, relations)
    evidence = {
        "rule": rule,
        "confidence": round(record[walks.CONFIDENCE_BITS] / walks.CONFIDENCE_SCALE, 6),
        "support": record[walks.RECORDED_SUPPORT],
        "triples": [_atom(step, names[place:], relations) for place, step in enumerate(steps)],
    }
    if "label" in rows[anchor]:
        labels = [row["label"] or row["name"] for row in visited]
        evidence["labels"] = [_atom(step, labels[place:], relations) for place, step in enumerate(steps)]
    return evidence
