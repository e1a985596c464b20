"""A training step: a batch's loss, and its gradients. The loop applies them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bigkge.kernels import Loss, own_answer_mask
from bigkge.models.base import OTHER, SIDES, Model, Neighbours, Query, Side
from bigkge.training.batches import Batch
from bigkge.training.known import KnownAnswers, random_turns
from bigkge.training.resident import ResidentShards
from bigkge.training.settings import TrainSettings


class TrainingStep(ABC):
    """Computes a batch's gradients, and leaves them with the tables for their optimisers' next step."""

    @abstractmethod
    def __call__(self, batch: Batch, queries: Tensor | None) -> Tensor:
        """The weighted loss, summed over the triples and both sides.

        A pool supplies the `queries` of its models: (2, chunks, triples, dim).
        """

    def finish(self) -> None:  # noqa: B027
        """Called after a visit's last step."""


@dataclass(frozen=True)
class AutogradStep(TrainingStep):
    """The definition of the objective. It works for every model, and is the reference for fused steps."""

    model: Model
    settings: TrainSettings
    entities: ResidentShards
    known: dict[Side, KnownAnswers]
    generator: torch.Generator

    @property
    def loss(self) -> Loss:
        settings = self.settings
        return Loss(settings.loss, settings.margin, settings.temperature, settings.smoothing, settings.sigmoid)

    def __call__(self, batch: Batch, queries: Tensor | None) -> Tensor:
        model, masks, terms = self.model, self.masks(batch), []
        plain = [model.embed(self.entities[ids]) for ids in batch.entities]
        encoded = [self._encode(plain[n], batch.entities[n], role, batch) for n, role in enumerate(SIDES)]
        for n, side in enumerate(SIDES):
            query = model.query(encoded[1 - n], batch.relation, side) if queries is None else Query(queries[n], "tail")
            negatives = batch.negatives[n]
            positive = model.match_pairs(query, encoded[n]).flatten()
            negative = model.match(query, self._encode(model.embed(self.entities[negatives]), negatives, side))
            masked, weights = masks[n].flatten(0, 1), batch.weights[n].flatten()
            terms.append(self.loss(positive, negative.flatten(0, 1), masked, weights, batch.offsets_of(n)))
        return self._backward(terms[0] + terms[1], batch, *plain)

    def masks(self, batch: Batch) -> Tensor:
        """The negatives that don't count against each triple: (2, chunks, triples, negatives)."""
        if not self.settings.mask:
            return own_answer_mask(batch.entities.flatten(0, 1), batch.negatives.flatten(0, 1)).unflatten(0, (2, -1))
        sides = enumerate(self.known[side] for side in SIDES)
        return torch.stack(
            [known.mask(batch.entities[1 - n], batch.relation, batch.negatives[n]) for n, known in sides]
        )

    def _encode(self, vectors: Tensor, ids: Tensor, role: Side, trained: Batch | None = None) -> Tensor:
        """Add context from the resident shards, without the triple being `trained`, which would give it away."""
        if not (count := self.model.neighbours):
            return vectors
        others, relation, present = self.known[OTHER[role]].sample(ids, count, random_turns(ids.shape, self.generator))
        if trained:
            partners = trained.entities[SIDES.index(OTHER[role])]
            present &= (others != partners[..., None]) | (relation != trained.relation[..., None])
        return self.model.encode(vectors, role, Neighbours(self.model.embed(self.entities[others]), relation, present))

    def _backward(self, total: Tensor, batch: Batch, tails: Tensor, heads: Tensor) -> Tensor:
        """Add regularisation and relation prediction to the two sides' loss, and take the gradients."""
        if self.settings.n3 or self.settings.l2 or self.settings.relation_prediction:
            total = total + self._side_terms(batch, tails, heads).mul(batch.weights.sum(0)).sum()
        total.backward()
        return total.detach()

    def _side_terms(self, batch: Batch, tails: Tensor, heads: Tensor) -> Tensor:
        """Regularisation and relation prediction for each triple, as the mean of its two sides: (chunks, triples)."""
        model, settings, terms = self.model, self.settings, []
        forward, backward = (batch.relation, heads, tails), (model.orient(batch.relation, "head")[0], tails, heads)
        directions = [forward, backward] if model.settings.reciprocal else [forward]
        for power, strength in ((2, settings.l2), (3, settings.n3)):
            if strength:
                terms += [strength * model.entity_size(entities, power) for entities in (tails, heads)]
                terms += [strength / len(directions) * model.relation_size(ids, power) for ids, *_ in directions]
        for relation, anchors, answers in directions if settings.relation_prediction else ():
            scores = model.match_relations(anchors.flatten(0, 1), answers.flatten(0, 1))
            losses = functional.cross_entropy(scores, relation.flatten(), reduction="none").view_as(relation)
            terms.append(settings.relation_prediction / len(directions) * losses)
        return sum(terms[1:], terms[0])
