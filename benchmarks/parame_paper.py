"""ParamE's gate in its paper's form, in plain torch, to set beside ours. Prints each side's filtered MRR as JSON.

It has what ours lacks: batch normalisation, a loss over all entities, batches of one relation, and Adam.
"""

import argparse
import json
import math
import time
from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional

from bigkge.data.tables import read_triples

SPLITS = ("train", "valid", "test")
DIM, WIDTH, BATCH = 200, 400, 128
INPUT_DROPOUT, DROPOUT, SMOOTHING = 0.3, 0.4, 0.1
RATE, NORMALISATION_RATE = 0.003, 0.05  # a relation's mean query is all in the latter's bias, which gets few steps
ENTITY_SCALE = 0.1
VALIDATIONS = 5

Answers = dict[int, dict[int, list[int]]]  # by relation, then by anchor


class Gate(nn.Module):
    """One relation's network. Its batch statistics are its own."""

    def __init__(self) -> None:
        super().__init__()
        self.weights, self.normalise = nn.Linear(DIM, 2 * WIDTH, bias=False), nn.BatchNorm1d(WIDTH)

    def forward(self, anchors: Tensor) -> Tensor:
        gate, value = self.weights(anchors).chunk(2, dim=1)
        return self.normalise((1 - gate.sigmoid()) * value.tanh())


class ParamE(nn.Module):
    def __init__(self, entities: int, relations: int) -> None:
        super().__init__()
        self.entities = nn.Parameter(torch.randn(entities, DIM) * ENTITY_SCALE)
        self.networks = nn.ModuleList(Gate() for _ in range(relations))
        self.projection = nn.Linear(WIDTH, DIM)
        self.offset = nn.Parameter(-torch.tensor(float(entities)).log())  # nearly every candidate is false

    def forward(self, anchors: Tensor, relation: int) -> Tensor:
        """The scores of all entities."""
        vectors = functional.embedding(anchors, self.entities, sparse=True)
        hidden = self.networks[relation](functional.dropout(vectors, INPUT_DROPOUT, self.training))
        return self.projection(functional.dropout(hidden, DROPOUT, self.training)) @ self.entities.T + self.offset


def read_graph(folder: Path) -> tuple[dict[str, list[tuple[int, int, int]]], int]:
    """Each split's (anchor, relation, answer) queries, and the number of entities. Odd relations ask for heads."""
    entities: dict[str, int] = defaultdict(lambda: len(entities))
    relations: dict[str, int] = defaultdict(lambda: len(relations))
    queries: dict[str, list[tuple[int, int, int]]] = {split: [] for split in SPLITS}
    for split in SPLITS:
        for triple in pa.concat_tables(read_triples(next(folder.glob(f"{split}.*")))).to_pylist():
            head, relation, tail = entities[triple["head"]], relations[triple["relation"]], entities[triple["tail"]]
            queries[split] += [(head, 2 * relation, tail), (tail, 2 * relation + 1, head)]
    return queries, len(entities)


def answers_of(queries: list[tuple[int, int, int]]) -> Answers:
    answers: Answers = defaultdict(lambda: defaultdict(list))
    for anchor, relation, answer in queries:
        answers[relation][anchor].append(answer)
    return answers


def cells_of(answers: dict[int, list[int]], anchors: list[int]) -> tuple[Tensor, Tensor]:
    """Where the anchors' answers are in their matrix of scores."""
    rows = torch.repeat_interleave(torch.tensor([len(answers[anchor]) for anchor in anchors]))
    return rows, torch.tensor([answer for anchor in anchors for answer in answers[anchor]])


@torch.no_grad()
def evaluate(model: ParamE, asked: Answers, known: Answers) -> dict[str, float]:
    """Filtered MRR, with the mean rank for ties."""
    model.eval()
    reciprocals: list[list[Tensor]] = [[], []]
    for relation, own in asked.items():
        anchors = [anchor for anchor, answers in own.items() for _ in answers]
        scores = model(torch.tensor(anchors), relation)
        true = scores.gather(1, torch.tensor([answer for answers in own.values() for answer in answers])[:, None])
        scores[cells_of(known[relation], anchors)] = -torch.inf
        reciprocals[relation % 2].append(1 / (1 + (scores > true).sum(1) + (scores == true).sum(1) / 2))
    model.train()
    tails, heads = (float(torch.cat(side).mean()) for side in reciprocals)
    return {"mrr": (tails + heads) / 2, "tails": tails, "heads": heads}


def add_gradients(model: ParamE, relation: int, answers: dict[int, list[int]]) -> None:
    """Those of the binary cross-entropy of some of a relation's anchors, against all entities."""
    candidates = list(answers)
    drawn = torch.randperm(len(candidates))[:BATCH].tolist()
    anchors = [candidates[place] for place in drawn] * (2 if len(drawn) == 1 else 1)  # one has no variance
    scores = model(torch.tensor(anchors), relation)
    errors = scores.detach().sigmoid().sub_(SMOOTHING / scores.shape[1])
    errors[cells_of(answers, anchors)] -= 1 - SMOOTHING
    scores.backward(errors.div_(BATCH))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path, help="a folder of splits")
    parser.add_argument("--steps", type=int, default=30_000)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    queries, entities = read_graph(options.graph)
    train, valid, test = (answers_of(queries[split]) for split in SPLITS)
    known = answers_of([query for split in SPLITS for query in queries[split]])
    model, started = ParamE(entities, len(train)), time.monotonic()
    rates = {name: NORMALISATION_RATE if "normalise.bias" in name else RATE for name, _ in model.named_parameters()}
    groups = [
        {"params": [own for name, own in model.named_parameters() if rates[name] == rate], "lr": rate}
        for rate in (RATE, NORMALISATION_RATE)
    ]
    optimiser = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, options.steps)
    # A relation comes in proportion to its anchors. By its triples, the few with thousands of answers swamp the rest.
    batches = torch.tensor([math.ceil(len(train[relation]) / BATCH) for relation in range(len(train))])
    for step, relation in enumerate(batches.float().multinomial(options.steps, replacement=True).tolist(), 1):
        add_gradients(model, relation, train[relation])
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if step % (options.steps // VALIDATIONS) == 0:
            figures = {"step": step, "minutes": (time.monotonic() - started) / 60}
            print(json.dumps(figures | {"valid": evaluate(model, valid, known)}), flush=True)
    print(json.dumps({"test": evaluate(model, test, known)}))


if __name__ == "__main__":
    main()
