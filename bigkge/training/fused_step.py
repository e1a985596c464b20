"""The step of models whose relations are vectors: a pass over the triples, the negatives' loss, and a pass back."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bigkge.kernels import report_build_failure, using_kernels, wants_tuned_kernels
from bigkge.kernels.contrast import Contrast, Targets, contrast
from bigkge.kernels.differentiable import sum_in_order
from bigkge.kernels.reference.adagrad import Piece
from bigkge.kernels.reference.losses import LossFormula
from bigkge.kernels.triples import (
    BILINEAR,
    Negatives,
    Queries,
    StepGradients,
    Triples,
    backward,
    bilinear_step,
    forward,
)
from bigkge.models.base import FusedForm, Query
from bigkge.models.registry import MODELS
from bigkge.training.batches import Batch
from bigkge.training.parameters import RelationParameters, take_gradients
from bigkge.training.resident import Basis
from bigkge.training.spectra import as_spectra, as_vectors, packed
from bigkge.training.stacked_step import StackedStep
from bigkge.training.steps import AutogradStep, TrainingStep

TOLERANCE = 0.03  # of the check against autograd, as a share of the gradients' length; bfloat16 is within it
SPECTRA = Basis(as_spectra, as_vectors)

_checked: dict[str, bool] = {}  # whether a kind of step has agreed with autograd in this process


class FusedStep(TrainingStep):
    """Where its kernels can't be built, or fail their check, its `reference` takes over."""

    def __init__(self, reference: AutogradStep, form: FusedForm, relations: RelationParameters, bf16: bool) -> None:
        self._reference, self._form, self._bf16 = reference, form, bf16
        self._tables = [reference.entities.vectors, *(relations.row_table(name) for name in form.tables)]
        self._works: bool | None = None
        settings = reference.settings
        is_plain_softmax = settings.loss == "softmax" and not settings.relation_prediction
        self._may_be_one_kernel = form.family in BILINEAR and is_plain_softmax and self._tables[0].is_cpu
        self._rooms: dict[Any, Any] = {}

    def __call__(self, batch: Batch, queries: Tensor | None) -> Tensor:
        if self._works is None:
            self._works = self._is_trusted(batch)
        if self._works and (found := self._gradients(batch)):
            for table, pieces in zip(self._tables, found.pieces, strict=True):
                table.pieces += pieces
            return found.loss
        self._works = False
        self.finish()
        return self._reference(batch, queries)

    def finish(self) -> None:
        self._reference.entities.change_basis(None)

    def _gradients(self, batch: Batch) -> StepGradients | None:
        self._reference.entities.change_basis(SPECTRA if self._form.family == "spectral" else None)
        model, settings, entities = self._reference.model, self._reference.settings, self._reference.entities
        triples = Triples(
            family=self._form.family,
            entities=entities.vectors.data,
            relations=[table.data for table in self._tables[1:]],
            answers=entities.rows_of(batch.entities).view(2, -1),
            relation=batch.relation.flatten(),
            weights=batch.weights.view(2, -1),
            reciprocal=model.relations // 2 if model.settings.reciprocal else 0,
            n3=settings.n3,
            l2=settings.l2,
            with_pairs=settings.relation_prediction > 0,
        )
        rows = entities.rows_of(batch.negatives).flatten(0, 1)
        if self._may_be_one_kernel:
            masked = self._reference.masks(batch).flatten(0, 2) if settings.mask else None
            negatives = Negatives(rows, masked, batch.offsets, settings.temperature, self._bf16)
            if found := bilinear_step(triples, negatives, self._rooms):
                return found
            self._may_be_one_kernel = False
        return self._in_passes(batch, triples, rows)

    def _in_passes(self, batch: Batch, triples: Triples, negatives: Tensor) -> StepGradients | None:
        if (queries := forward(triples)) is None:
            return None
        ranked = self._against_negatives(batch, queries, negatives)
        vector_grads, negative_grads, *scale_grads = ranked.input_grads
        shape = queries.vectors.shape
        scales = scale_grads[0].reshape(shape) if scale_grads else None
        grads = Queries(vector_grads.reshape(shape), ranked.score_grads.view(2, -1), scales)
        loss = ranked.loss if queries.penalties is None else ranked.loss + sum_in_order(queries.penalties)
        dense: list[list[Piece]] = [[] for _ in triples.relations]
        if queries.pairs is not None:
            predicted = self._against_relations(triples, queries.pairs, queries.scores)
            pair_grads, *table_grads = predicted.input_grads
            grads.scores.view(-1)[: len(predicted.score_grads)] += predicted.score_grads
            loss, grads = loss + predicted.loss, replace(grads, pairs=pair_grads.view(-1, *shape[1:]))
            dense = [[(None, gradient)] for gradient in table_grads]
        if (rows := backward(triples, grads)) is None:
            return None
        of_entities = [rows.entities, (negatives.flatten(), negative_grads.flatten(0, 1))]
        return StepGradients(
            loss, [of_entities, *([*more, own] for more, own in zip(dense, rows.relations, strict=True))]
        )

    def _against_negatives(self, batch: Batch, queries: Queries, rows: Tensor) -> Contrast:
        """The gradients are by the queries' vectors, the negatives' rows and any scales."""
        reference, model, table = self._reference, self._reference.model, self._tables[0].data
        masked, shape = reference.masks(batch).flatten(0, 2), (len(rows), -1, table.shape[1])
        targets = Targets(reference.loss, queries.scores.view(-1), masked, batch.weights.view(-1), batch.offsets)
        inputs = queries.vectors, table.index_select(0, rows.flatten()), queries.scales

        def match(vectors: Tensor, negatives: Tensor, scales: Tensor | None = None) -> Tensor:
            return model.match(Query(vectors, "tail", scales), model.embed(negatives))

        return contrast(match, [tensor.view(shape) for tensor in inputs if tensor is not None], targets)

    def _against_relations(self, triples: Triples, pairs: Tensor, scores: Tensor) -> Contrast:
        """Relation prediction: a triple's own score against those of its two entities under every other relation."""
        directions, device = 2 if triples.reciprocal else 1, pairs.device
        own = torch.cat([triples.relation, triples.relation + triples.reciprocal][:directions])
        masked = own.unsqueeze(1) == torch.arange(len(triples.relations[0]), device=device)
        weight = triples.weights.sum(0).repeat(directions) * (self._reference.settings.relation_prediction / directions)

        def match(pairs: Tensor, *tables: Tensor) -> Tensor:
            relations = packed(*tables) if triples.family == "spectral" else torch.cat(tables, dim=1)
            return self._reference.model.comparator.all_pairs(pairs, relations[None])

        targets = Targets(LossFormula("softmax"), scores[:directions].flatten(), masked, weight, None)
        return contrast(match, [pairs[:directions].view(1, len(own), -1), *triples.relations], targets)

    def _is_trusted(self, batch: Batch) -> bool:
        """Whether the step may be used. On hardware that its tests may not have met, it is first checked."""
        model, table = self._reference.model, self._tables[0]
        if table.is_cpu and not self._bf16:
            return True
        kind = repr((model.settings, model.stage, self._reference.settings, table.device, self._bf16))
        if kind not in _checked:
            _checked[kind] = self._agrees_with_autograd(batch.first_chunk())
        return _checked[kind]

    def _agrees_with_autograd(self, batch: Batch) -> bool:
        with using_kernels("reference"):
            expected = StepGradients(self._reference(batch, None), list(map(take_gradients, self._tables)))
        if (found := self._gradients(batch)) is None:
            return False
        errors, sizes = [(found.loss - expected.loss).abs()], [expected.loss.abs()]
        for number, (ours, theirs) in enumerate(zip(found.pieces, expected.pieces, strict=True)):
            rows = _signed_rows(theirs)
            total = as_spectra(rows.sum(0)) if number == 0 and self._form.family == "spectral" else rows.sum(0)
            errors.append((_signed_rows(ours).sum(0) - total).norm())
            sizes.append(torch.maximum(total.norm(), rows.norm()))
        # A loss that has diverged is no fault of the kernels'.
        agrees = bool((torch.stack(errors) <= TOLERANCE * torch.stack(sizes)).all() or not expected.loss.isfinite())
        if not agrees:
            report_build_failure(f"the fused step of {self._reference.model.settings.name} differs from autograd")
        return agrees


def _signed_rows(pieces: list[Piece]) -> Tensor:
    """Each gradient times a number that follows from its row. Their sum tells which row got what, and is small."""
    rows = [torch.arange(len(grads), device=grads.device) if rows is None else rows for rows, grads in pieces]
    return torch.cat([grads for _, grads in pieces]) * torch.cat(rows).float().cos().unsqueeze(1)


def quickest_step(reference: AutogradStep, relations: RelationParameters, bf16: bool) -> TrainingStep:
    """The step that suits a model and its settings. A user's own model, even a subclass of ours, gets `reference`."""
    model, settings = reference.model, reference.settings
    if type(model) not in MODELS.values():
        return reference
    if (form := model.fused_form) and wants_tuned_kernels():
        lacks_terms = form.family not in BILINEAR and (settings.n3 or settings.l2)
        # A change of basis would not keep frozen entities' bits, nor the meaning of a state for each value.
        needs_vectors = settings.l2 or settings.freeze or settings.optimiser == "adagrad"
        if not (lacks_terms or (form.family == "spectral" and needs_vectors)):
            return FusedStep(reference, form, relations, bf16)
    return StackedStep(**vars(reference)) if model.stacks_sides else reference
