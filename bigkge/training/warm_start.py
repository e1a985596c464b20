"""Starting values from an earlier run, matched by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bigkge.data.names import Names
from bigkge.inference.snapshot import Snapshot, gather
from bigkge.models.base import Model
from bigkge.training.parameters import frozen


@dataclass(frozen=True)
class WarmStart:
    """What is carried over keeps its optimiser state, so that it moves slowly while what is new moves fast."""

    earlier: Snapshot
    earlier_names: Names
    names: Names
    relations: np.ndarray  # each relation's id in the earlier run, or -1
    freeze: bool

    def relation_sources(self, model: Model) -> np.ndarray:
        if not model.settings.reciprocal:
            return self.relations
        reciprocals = np.where(self.relations < 0, -1, self.relations + len(self.earlier.graph.relations))
        return np.concatenate([self.relations, reciprocals])

    def fill_model(self, model: Model) -> dict[str, Tensor]:
        """Copy parameters into `model`, and give the optimiser's state for them."""
        inherited = model.inherit(self.earlier.model(), torch.from_numpy(self.relation_sources(model)))
        theirs = self.earlier.optimiser_state()
        state = {name: torch.zeros_like(parameter.data) for name, parameter in model.named_parameters()}
        for name, (rows, their_rows) in inherited.items():
            torch.atleast_1d(state[name])[rows] = frozen(torch.atleast_1d(theirs[name])[their_rows], self.freeze)
        return state

    def fill_entities(self, ids: Sequence[np.ndarray], vectors: Tensor, state: Tensor) -> None:
        """Overwrite the rows of the entities that the earlier run has. Takes one pass over its shards."""
        source = self.earlier_names.find(self.names.rows(np.concatenate(ids))["name"])
        sharding = self.earlier.graph.sharding
        for array, into in (("embeddings", vectors), ("optimiser", state)):
            gather(sharding, source, partial(self.earlier.shard, array=array), into.numpy(), range(sharding.shards))
        known = torch.from_numpy(source >= 0)
        state[known] = frozen(state[known], self.freeze)
