"""Which shards meet, when, and on which worker. Plain data, derived from the seed, the epoch and the buckets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Group = tuple[int, ...]
DEALS = 8


@dataclass(frozen=True)
class Visit:
    """Two groups of shards held together. It trains every triple between them, and a share of those inside each."""

    number: int
    groups: tuple[Group, ...]  # one, when everything is resident
    turns: tuple[int, ...]  # which share of each group's own triples
    shares: int

    @property
    def shards(self) -> Group:
        return sum(self.groups, ())

    def portions(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where this visit's part of each bucket among its shards starts and ends, given all the buckets' sizes."""
        sizes = sizes[np.ix_(self.shards, self.shards)]
        group = np.repeat(np.arange(len(self.groups)), [len(group) for group in self.groups])
        inside, turn = group[:, None] == group, np.array(self.turns)[group][:, None]
        first, last = (sizes * bound // self.shares for bound in (turn, turn + 1))
        return np.where(inside, first, 0), np.where(inside, last, sizes)

    def triples(self, sizes: np.ndarray) -> int:
        first, last = self.portions(sizes)
        return int((last - first).sum())


Round = tuple[Visit | None, ...]  # a visit for each worker


@dataclass(frozen=True)
class Assignment:
    """One worker's part in a round."""

    visit: Visit | None
    merges: int = 1  # how often all workers sum their changes to the relations
    following: Visit | None = None
    read_ahead: Group = ()  # shards of the following visit that no other worker can be changing
    hand_over: Group = ()  # shards that another worker needs in the next round


def group_count(shards: int, resident: int) -> int:
    return 1 if resident >= shards else -(-shards // (resident // 2))


def _tournament(players: int) -> list[list[tuple[int, int]]]:
    """Round-robin by the circle method: every pair once, in rounds where nobody plays twice."""
    circle = players - 1 + players % 2
    return [
        [(day, circle)] * (circle < players)
        + [((day + step) % circle, (day - step) % circle) for step in range(1, circle // 2 + 1)]
        for day in range(circle)
    ]


def _deal(loads: np.ndarray, groups: int, random: np.random.Generator) -> list[np.ndarray]:
    """The most even of a few random deals, since a round lasts as long as its largest visit."""
    deals = (np.array_split(random.permutation(len(loads)), groups) for _ in range(DEALS))
    return min(deals, key=lambda deal: sum(int(loads[group].sum()) ** 2 for group in deal))


def plan_epoch(
    shards: int, resident: int, workers: int, seed: int, epoch: int, loads: np.ndarray | None = None
) -> list[Round]:
    """Deal the shards into groups anew, and order the visits. The visits themselves don't depend on `workers`.

    `loads` is how many triples each shard is in.
    """
    count = group_count(shards, resident)
    if count == 1:
        return [(Visit(0, (tuple(range(shards)),), (0,), 1), *[None] * (workers - 1))]
    dealt = _deal(np.ones(shards) if loads is None else loads, count, np.random.default_rng([seed, epoch]))
    groups = [tuple(sorted(group.tolist())) for group in dealt]
    met, days = [0] * count, []
    for day in _tournament(count):
        visits = []
        for pair in day:
            number = max(pair) * count + min(pair)
            visits.append(Visit(number, tuple(groups[g] for g in pair), tuple(met[g] for g in pair), count - 1))
            met[pair[0]], met[pair[1]] = met[pair[0]] + 1, met[pair[1]] + 1
        days.append(visits)
    batches = [days] if workers < count // 2 else [[day] for day in days]
    rounds: list[Round] = []
    for batch in batches:
        _extend(rounds, [visit for day in batch for visit in day], workers)
    return rounds


def _extend(rounds: list[Round], visits: list[Visit], workers: int) -> None:
    """Add rounds until `visits` are done. A worker takes the earliest, preferring one that lets it keep a group."""
    pending = dict.fromkeys(visits)
    of_group: dict[Group, list[Visit]] = {}
    for visit in visits:
        for group in visit.groups:
            of_group.setdefault(group, []).append(visit)
    place = {visit.number: index for index, visit in enumerate(visits)}
    while pending:
        chosen: list[Visit | None] = [None] * workers
        busy: set[Group] = set()
        for keeping in (True, False):
            for worker, last in enumerate(rounds[-1] if rounds else chosen):
                if chosen[worker] or (keeping and not last):
                    continue
                queues = [of_group.get(group, []) for group in last.groups] if keeping and last else [pending]
                free = (next((v for v in queue if busy.isdisjoint(v.groups)), None) for queue in queues)
                if options := [visit for visit in free if visit]:
                    chosen[worker] = visit = min(options, key=lambda option: place[option.number])
                    busy.update(visit.groups)
                    del pending[visit]
                    for group in visit.groups:
                        of_group[group].remove(visit)
        rounds.append(tuple(chosen))


def without(rounds: Sequence[Round], finished: Sequence[int]) -> list[Round]:
    done = set(finished)
    left = [tuple(visit if visit and visit.number not in done else None for visit in round_) for round_ in rounds]
    return [round_ for round_ in left if any(round_)]


def assignments(rounds: Sequence[Round], index: int, merges: int) -> list[Assignment]:
    def held_by_others(index: int, worker: int) -> set[int]:
        visits = rounds[index] if 0 <= index < len(rounds) else ()
        return {shard for other, visit in enumerate(visits) if visit and other != worker for shard in visit.shards}

    planned = []
    for worker, visit in enumerate(rounds[index]):
        following = rounds[index + 1][worker] if index + 1 < len(rounds) else None
        # What another worker had in the last round, it is still writing in this one.
        changing, wanted = (
            held_by_others(index - 1, worker) | held_by_others(index, worker),
            held_by_others(index + 1, worker),
        )
        read_ahead = tuple(shard for shard in (following.shards if following else ()) if shard not in changing)
        hand_over = tuple(shard for shard in (visit.shards if visit else ()) if shard in wanted)
        planned.append(Assignment(visit, merges, following, read_ahead, hand_over))
    return planned
