"""What a worker reads for a visit, besides its shards: the triples to train, and their indices."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bigkge.inference.answer_counts import AnswerCounts
from bigkge.models.base import SIDES, Side
from bigkge.storage.buckets import Buckets
from bigkge.storage.counts import Counts
from bigkge.storage.edges import Edges
from bigkge.training.indexing import as_tensor, placed
from bigkge.training.known import KnownAnswers
from bigkge.training.sampling import RelationAnswers
from bigkge.training.schedule import Visit


@dataclass(frozen=True)
class VisitEdges:
    """A visit's triples. It numbers its entities from 0, shard after shard."""

    trained: Edges[Tensor]
    # Of every triple among the visit's shards, also those that other visits train. Empty unless it is asked for.
    known: dict[Side, KnownAnswers]
    answers: dict[Side, RelationAnswers]  # empty unless the prior or the sampler needs them
    entities: int
    resident_share: float = 1.0  # of the graph's entities
    mean_weight: float = 1.0  # of the graph's training triples

    @staticmethod
    def none() -> "VisitEdges":
        """For a worker that is idle in a round."""
        return VisitEdges(Edges(torch.empty(0, 0)), {}, {}, 0)

    @staticmethod
    def read(
        buckets: Buckets, counts: Counts | None, visit: Visit, device: str, with_known: bool = True
    ) -> "VisitEdges":
        edges, sizes = buckets.among(visit.shards)
        starts = np.cumsum([0, *map(buckets.sharding.size, visit.shards)], dtype=np.int32)
        edges.head[:] += starts[:-1].repeat(sizes.sum(1))
        edges.tail[:] += np.tile(starts[:-1], len(sizes)).repeat(sizes.flatten())
        entities, relations = int(starts[-1]), buckets.relation_counts.shape[1]
        trained, known = Edges(placed(edges.table, device)), dict[Side, KnownAnswers]()
        if with_known:
            known["tail"] = KnownAnswers.of(trained.head, trained.relation, trained.tail, entities, relations)
            known["head"] = KnownAnswers.of(trained.tail, trained.relation, trained.head, entities, relations)
        if visit.shares > 1:
            first, last = visit.portions(sizes)
            lengths = np.stack([first, last - first, sizes - last], axis=-1).flatten()
            is_trained = placed(np.tile([False, True, False], sizes.size).repeat(lengths), device)
            table = trained.table
            trained = Edges(table[is_trained] if isinstance(table, Tensor) else table.compress(is_trained, axis=0))
        answers = (
            {side: RelationAnswers.of(AnswerCounts.read(counts, visit.shards, side, device)) for side in SIDES}
            if counts
            else {}
        )
        share = entities / buckets.sharding.entities
        return VisitEdges(Edges(as_tensor(trained.table)), known, answers, entities, share, buckets.mean_weight)
