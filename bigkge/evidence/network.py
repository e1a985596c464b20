"""The small networks that weigh a candidate's evidence, and the loop that fits them."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from bigkge.evidence.candidates import BY_EMBEDDING
from bigkge.kernels.walks import DEGREE, FEATURES, KINDS, LARGEST, LINKED, SUMMARIES

WIDTH = 64
SMALLEST_SUM = 0.003  # of confidences; their logarithms start from here
# The embedding's inputs follow the graph's.
LOG_SHARE, GAP, LOG_RANK, SCORE = range(FEATURES, INPUTS := FEATURES + 4)
FLOOR = -20.0  # of a log share
RATE, WEIGHT_DECAY, RELATION_DECAY = 0.01, 0.02, 0.5
# Train shows how often a known triple is linked, and not how often a missing one is. So a link's odds are discounted,
# but no further than leaves linked answers ranked better than the embedding ranks them.
LINK_DISCOUNT = math.log(6)
HELD_OUT_ONE_IN = 8
CHECKS = 10  # on the held-out queries, during a fit


def graph_inputs(features: np.ndarray) -> Tensor:
    """The features from `walks.gather`, on scales that suit a network."""
    inputs = torch.from_numpy(features).clone()
    evidence = inputs[..., :LINKED].unflatten(-1, (KINDS, SUMMARIES))
    evidence[..., LARGEST].sqrt_().mul_(3)
    evidence[..., LARGEST + 1 :].div_(SMALLEST_SUM).log1p_().div_(3)
    inputs[..., DEGREE:].log1p_().div_(2)
    return inputs


def inputs_of(features: np.ndarray, scores: Tensor) -> Tensor:
    """What `Combiner` is given: (queries, candidates, INPUTS). Where a score is -inf, so is `LOG_SHARE`."""
    present, best = scores.isfinite(), scores[:, :BY_EMBEDDING]
    log_share = (scores - best.logsumexp(1, keepdim=True)).clamp(FLOOR, 0).where(present, -math.inf)
    gap = scores - best.where(best.isfinite(), math.inf).amin(1, keepdim=True)
    rank = present.cumsum(1).clamp(1, BY_EMBEDDING + 1)
    own = [log_share, gap.asinh().where(present, 0), rank.log() / 2, (scores / 4).asinh().where(present, 0)]
    return torch.cat([graph_inputs(features), torch.stack(own, dim=-1)], dim=-1)


def _rows(table: Tensor, ids: Tensor) -> Tensor:
    """`table[ids]`. On several threads, that would sum its gradients in another order each time."""
    return nn.functional.embedding(ids, table)


class Combiner(nn.Module):
    """Gives the logit of each candidate being a query's answer, and last that of none of them being it."""

    def __init__(self, directions: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(INPUTS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.strongest = nn.Linear(LINKED, WIDTH, bias=False)
        self.context, self.none = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.by_direction = nn.Parameter(torch.zeros(directions, 2 * WIDTH))
        self.output, self.share_weight = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.ones(()))
        self.calibration = nn.Parameter(torch.tensor([1.0, 0.0, 0.0]), requires_grad=False)

    def forward(self, inputs: Tensor, directions: Tensor) -> Tensor:
        """(queries, candidates, INPUTS) gives (queries, candidates + 1). It starts as the embedding's own order."""
        absent, inputs = inputs[..., LOG_SHARE].isinf(), inputs.float().nan_to_num(neginf=FLOOR)
        log_share = inputs[..., LOG_SHARE].clone()
        inputs[..., LOG_SHARE] /= 4
        shift, output = _rows(self.by_direction, directions).unsqueeze(1).chunk(2, dim=-1)
        strongest = inputs[..., :LINKED].masked_fill(absent[..., None], 0).amax(1, keepdim=True)  # of the query's
        hidden = (self.first(inputs) + (shift + self.strongest(strongest))).relu()
        weights = log_share.masked_fill(absent, 4 * FLOOR).mul(0.5).softmax(1).unsqueeze(1)
        context = self.context(weights @ hidden)  # what the query's other candidates are like
        hidden = (self.second(hidden) + context).relu()
        logits = (hidden @ (self.output + output).mT)[..., 0] + self.share_weight * log_share
        return torch.cat([logits.masked_fill(absent, -math.inf), self.none(context[:, 0].relu())], dim=1)

    def log_probabilities(self, logits: Tensor, calibration: Tensor | None = None) -> Tensor:
        """Calibrated by a temperature, and by a shift of "none" that grows with the best candidate's lead over it."""
        scale, shift, slope = self.calibration if calibration is None else calibration
        absent, shares = logits.isinf(), logits.log_softmax(1).clamp_min(4 * FLOOR)
        none = scale * shares[:, -1:] + shift + slope * shares[:, :-1].amax(1, keepdim=True).exp()
        return torch.cat([scale * shares[:, :-1], none], dim=1).masked_fill(absent, -math.inf).log_softmax(1)


class Judge(nn.Module):
    """Gives a triple's log odds from the graph's evidence alone. So it can be fitted to training triples."""

    def __init__(self, directions: int) -> None:
        super().__init__()
        self.first = nn.Linear(FEATURES, WIDTH)
        self.by_direction = nn.Parameter(torch.zeros(directions, WIDTH))
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(WIDTH, WIDTH // 2), nn.ReLU(), nn.Linear(WIDTH // 2, 1))

    def forward(self, inputs: Tensor, directions: Tensor) -> Tensor:
        logits: Tensor = self.rest(self.first(inputs) + _rows(self.by_direction, directions))
        return logits.squeeze(-1)


class Weigher(nn.Module):
    """A refinement's networks. With a judge of `links`, the combiner has no say on candidates that train links."""

    def __init__(self, directions: int, has_links: bool) -> None:
        super().__init__()
        self.combiner, self.links = Combiner(directions), Judge(directions) if has_links else None

    def inputs(self, features: np.ndarray, scores: np.ndarray, directions: Tensor) -> tuple[Tensor, Tensor]:
        """The combiner's inputs, and the log odds of each linked candidate against all unlinked ones, or else -inf."""
        odds = torch.full((len(scores), scores.shape[1] + 1), -math.inf)
        if self.links is not None:
            is_linked = (features[..., LINKED] > 0) & np.isfinite(scores)
            query, place = map(torch.from_numpy, is_linked.nonzero())
            odds[query, place] = self.links(graph_inputs(features[is_linked]), directions[query]) - LINK_DISCOUNT
            scores = np.where(is_linked, -np.inf, scores)
        return inputs_of(features, torch.from_numpy(scores)), odds

    def forward(self, inputs: Tensor, odds: Tensor, directions: Tensor) -> Tensor:
        """The log probability of each candidate being the answer, and last of none being it."""
        unlinked = self.combiner.log_probabilities(self.combiner(inputs, directions).double())
        return odds.double().where(odds.isfinite(), unlinked).log_softmax(1)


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
