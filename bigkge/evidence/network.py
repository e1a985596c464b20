"""The small network that weighs a candidate's evidence, and the loop that fits it."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from bigkge.evidence.candidates import BY_EMBEDDING, Candidates
from bigkge.kernels.walks import DEGREE, FEATURES, KINDS, LARGEST, LINKED, SUMMARIES

WIDTH = 32
SMALLEST_SUM = 0.003  # of confidences; their logarithms start from here
# The embedding's inputs follow the graph's.
LOG_SHARE, GAP, LOG_RANK, SCORE = range(FEATURES, INPUTS := FEATURES + 4)
FLOOR = -20.0  # of a log share
RATE, WEIGHT_DECAY, RELATION_DECAY = 0.01, 0.02, 0.5
CHECKS = 10  # on the held-out queries, during a fit


def graph_inputs(features: np.ndarray) -> Tensor:
    """The features from `walks.gather`, on scales that suit a network."""
    inputs = torch.from_numpy(features).clone()
    evidence = inputs[..., :LINKED].unflatten(-1, (KINDS, SUMMARIES))
    evidence[..., LARGEST].sqrt_().mul_(3)
    evidence[..., LARGEST + 1 :].div_(SMALLEST_SUM).log1p_().div_(3)
    inputs[..., DEGREE:].log1p_().div_(2)
    return inputs


def inputs_of(candidates: Candidates, learns_links: bool) -> Tensor:
    """What the network is given: (queries, candidates, INPUTS). Where there is no candidate, `LOG_SHARE` is -inf.

    Where valid has no linked pairs, it can't say what a direct link is worth. A rule of one relation then counts as
    one of two with the same confidence, and the link itself counts for nothing.
    """
    features, scores = candidates.features, torch.from_numpy(candidates.scores)
    if not learns_links:
        features = features.copy()
        one, two = features[..., :SUMMARIES], features[..., SUMMARIES : 2 * SUMMARIES]
        two[..., LARGEST] = np.maximum(one[..., LARGEST], two[..., LARGEST])
        two[..., LARGEST + 1 :] += one[..., LARGEST + 1 :]
        one[:], features[..., LINKED] = 0, 0
    present, best = scores.isfinite(), scores[:, :BY_EMBEDDING]
    log_share = (scores - best.logsumexp(1, keepdim=True)).clamp(FLOOR, 0).where(present, -math.inf)
    gap = scores - best.where(best.isfinite(), math.inf).amin(1, keepdim=True)
    rank = torch.arange(1, scores.shape[1] + 1).clamp_max(BY_EMBEDDING + 1).expand_as(scores)
    own = torch.stack(
        [log_share, gap.asinh().where(present, 0), rank.log() / 2, (scores / 4).asinh().where(present, 0)], -1
    )
    return torch.cat([graph_inputs(features), own], dim=-1)


class Combiner(nn.Module):
    """Gives the logit of each candidate being a query's answer, and last that of none of them being it."""

    def __init__(self, directions: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(INPUTS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.context, self.none = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.by_direction = nn.Parameter(torch.zeros(directions, 2 * WIDTH))
        self.output, self.share_weight = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.ones(()))
        self.calibration = nn.Parameter(torch.tensor([1.0, 0.0, 0.0]), requires_grad=False)

    def forward(self, inputs: Tensor, directions: Tensor) -> Tensor:
        """(queries, candidates, INPUTS) gives (queries, candidates + 1). It starts as the embedding's own order."""
        absent, inputs = inputs[..., LOG_SHARE].isinf(), inputs.float().nan_to_num(neginf=FLOOR)
        log_share = inputs[..., LOG_SHARE].clone()
        inputs[..., LOG_SHARE] /= 4
        shift, output = self.by_direction[directions].unsqueeze(1).chunk(2, dim=-1)
        hidden = (self.first(inputs) + shift).relu()
        weights = log_share.masked_fill(absent, 4 * FLOOR).mul(0.5).softmax(1).unsqueeze(1)
        context = self.context(weights @ hidden)  # what the query's other candidates are like
        logits = ((self.second(hidden) + context).relu() * (self.output + output)).sum(
            -1
        ) + self.share_weight * log_share
        return torch.cat([logits.masked_fill(absent, -math.inf), self.none(context[:, 0].relu())], dim=1)

    def log_probabilities(self, logits: Tensor, calibration: Tensor | None = None) -> Tensor:
        """Calibrated by a temperature, and by a shift of "none" that grows with the best candidate's lead over it."""
        scale, shift, slope = self.calibration if calibration is None else calibration
        absent, shares = logits.isinf(), logits.log_softmax(1).clamp_min(4 * FLOOR)
        none = scale * shares[:, -1:] + shift + slope * shares[:, :-1].amax(1, keepdim=True).exp()
        return torch.cat([scale * shares[:, :-1], none], dim=1).masked_fill(absent, -math.inf).log_softmax(1)


class Judge(nn.Module):
    """Gives the log odds that a triple is a true one rather than a corruption, from the graph's evidence alone."""

    def __init__(self, directions: int) -> None:
        super().__init__()
        self.first = nn.Linear(FEATURES, 2 * WIDTH)
        self.by_direction = nn.Parameter(torch.zeros(directions, 2 * WIDTH))
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, inputs: Tensor, directions: Tensor) -> Tensor:
        inputs = inputs.index_fill(-1, torch.tensor(LINKED), 0)  # a symmetric triple is linked by its own reverse
        logits: Tensor = self.rest(self.first(inputs) + self.by_direction[directions])
        return logits.squeeze(-1)


def fit(
    network: nn.Module, loss_of: Callable[[Tensor], Tensor], fitted: Tensor, held_out: Tensor, steps: int, batch: int
) -> None:
    """Minimise the mean loss of the examples `fitted`, and keep the parameters that did best on those `held_out`."""
    groups = [
        {"params": [own], "weight_decay": RELATION_DECAY if name == "by_direction" else WEIGHT_DECAY}
        for name, own in network.named_parameters()
        if own.requires_grad
    ]
    optimiser, generator = torch.optim.AdamW(groups, RATE, fused=True), torch.Generator().manual_seed(0)
    least, best = math.inf, {}
    for step in range(steps + 1):
        if step % max(1, steps // CHECKS) == 0 or step == steps:
            with torch.no_grad():
                loss = sum(float(loss_of(part).sum()) for part in held_out.split(batch))
            if loss <= least:
                least, best = loss, {name: own.clone() for name, own in network.state_dict().items()}
        for group in optimiser.param_groups:
            group["lr"] = RATE * min(1, (step + 1) / 20) * (1 - step / (steps + 1))
        optimiser.zero_grad()
        with torch.enable_grad():
            loss_of(fitted[torch.randint(len(fitted), (batch,), generator=generator)]).mean().backward()
        optimiser.step()
    network.load_state_dict(best)
