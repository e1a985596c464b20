"""Walks on the training graph: they count how often rules hold, and gather the rules' evidence for candidates.

Every triple is an edge in both directions. Relation `r` is the direction `2r` from head to tail, and `2r + 1` back.
Only simple paths count, which visit no entity twice, so a triple is never evidence for itself.
"""

from typing import NamedTuple

import numpy as np

from bigkge.kernels.jit import loop, subroutine

ENTITY_BITS = 32  # an edge is `direction << ENTITY_BITS | entity`
ENTITY_MASK = (1 << ENTITY_BITS) - 1
LONGEST = 4  # path
SMOOTHING = 5  # confidence is support / (cases + SMOOTHING)

# The caps that bound a walk's time, whatever hubs it meets. Above one, evenly spaced edges are taken.
MOST_STEPS = 128  # entities that paths of one length go on from
MOST_BUNDLES = 4096
MOST_ENDS, MOST_MINED_ENDS = 200, 32  # of one bundle; a given candidate is looked up among them all
MOST_SHARED, MOST_SHARERS, SHARERS_IN_ALL = 64, 200, 3000  # an anchor's edges; those who share one; and all of those
MOST_OF_A_RELATION = 24  # edges of a sharer or a candidate
MOST_FOUND = 1 << 14  # entities that a walk keeps evidence for, and edges that it counts for the mirror
HASH_BITS = 16

# A bundle is the paths that differ only in their last edge: those of one entity in one direction.
KEY, PARENT, SOURCE, DIRECTION, FIRST, LAST, LENGTH, FAN_OUT = range(8)
# The kinds of evidence: paths of each length, then rules with a constant.
SHARED_EDGE, SHARED_ANSWER, MIRROR = range(LONGEST, KINDS := LONGEST + 3)
LARGEST, SUM, DISCOUNTED_SUM = range(SUMMARIES := 3)  # of a kind's confidences
# A candidate's other features follow those.
LINKED, IS_ANCHOR, DEGREE, COUNT, ANCHOR_DEGREE, ANCHOR_COUNT = range(
    KINDS * SUMMARIES, FEATURES := KINDS * SUMMARIES + 6
)
RULE_KEY, SUPPORT, CASES, BODY = range(4)  # a mined rule; its body is its directions, padded with -1
# A record of one path that is evidence. Its edges run from the anchor to the candidate, padded with -1.
CANDIDATE, KIND, RECORDED_SUPPORT, CONFIDENCE_BITS, PATH = range(5)
CONFIDENCE_SCALE = 1 << 40


class Adjacency(NamedTuple):
    starts: np.ndarray  # (entities + 1,)
    edges: np.ndarray  # (2 × triples,) ascending for each entity


class RuleIndex(NamedTuple):
    starts: np.ndarray  # (directions + 1,)
    keys: np.ndarray  # ascending for each direction
    support: np.ndarray
    cases: np.ndarray


class Room(NamedTuple):
    """A thread's working memory. `sizes` has how many entities are found, how many records made, and for how many."""

    bundles: np.ndarray
    hashed: np.ndarray  # each found value's place, or -1
    found: np.ndarray  # (places, 5): the value, where it is hashed, a tally, and its first and last witness
    evidence: np.ndarray  # (places, KINDS, SUMMARIES)
    tallied: np.ndarray
    sizes: np.ndarray
    records: np.ndarray

    @staticmethod
    def make(records: int = 0) -> "Room":
        return Room(
            bundles=np.empty((MOST_BUNDLES, FAN_OUT + 1), np.int64),
            hashed=np.full(1 << HASH_BITS, -1, np.int32),
            found=np.empty((2 * MOST_FOUND, 5), np.int64),
            evidence=np.empty((MOST_FOUND, KINDS, SUMMARIES), np.float32),
            tallied=np.empty(MOST_FOUND, np.int64),
            sizes=np.zeros(3, np.int64),
            records=np.empty((records, PATH + LONGEST), np.int64),
        )


VALUE, HASHED_AT, TALLY, FIRST_WITNESS, LAST_WITNESS = range(5)
FOUND, RECORDS, RECORDED = range(3)


@subroutine
def _mixed(key: int, more: int) -> int:
    mixed = (np.int64(key) + np.int64(more) + 1) * np.int64(0x5851F42D4C957F2D)
    return int(mixed ^ (mixed >> 29))


@subroutine
def _first_at_least(values: np.ndarray, value: int, low: int, high: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < value else (low, middle)
    return low


@subroutine
def _group(graph: Adjacency, entity: int, direction: int) -> tuple[int, int]:
    """Where an entity's edges in one direction begin and end."""
    end = graph.starts[entity + 1]
    first = _first_at_least(graph.edges, direction << ENTITY_BITS, graph.starts[entity], end)
    return first, _group_end(graph, direction, first, end)


@subroutine
def _group_end(graph: Adjacency, direction: int, first: int, end: int) -> int:
    beyond, step = (direction + 1) << ENTITY_BITS, 1
    while first + step < end and graph.edges[first + step] < beyond:  # most groups are short
        step *= 2
    return _first_at_least(graph.edges, beyond, first + step // 2, min(first + step, end))


@subroutine
def _has(graph: Adjacency, first: int, last: int, entity: int) -> bool:
    """Whether a group has an edge to an entity."""
    if first == last:
        return False
    edge = graph.edges[first] & ~ENTITY_MASK | entity
    return bool(graph.edges[_first_at_least(graph.edges, edge, first, last - 1)] == edge)


@subroutine
def _end(graph: Adjacency, first: int, last: int, number: int, count: int) -> int:
    """The entity of one of `count` evenly spaced edges of a group."""
    size = last - first
    return int(graph.edges[first + (number if count == size else number * size // count)] & ENTITY_MASK)


@subroutine
def _may_reach(bundles: np.ndarray, bundle: int, entity: int, asked: int, hidden: int) -> bool:
    """Whether a bundle's path to an entity is simple, and is not the anchor's hidden triple."""
    if entity == hidden and bundles[bundle, LENGTH] == 1 and bundles[bundle, DIRECTION] == asked:
        return False
    while bundle >= 0 and bundles[bundle, SOURCE] != entity:
        bundle = bundles[bundle, PARENT]
    return bundle < 0


@subroutine
def _quota(bundles: np.ndarray, begin: int, end: int, most: int) -> int:
    """How many edges each of some bundles may give, so that they give about `most` together."""
    quota = most
    while quota > 1:
        total = 0
        for bundle in range(begin, end):
            total += min(quota, bundles[bundle, LAST] - bundles[bundle, FIRST])
        if total <= most:
            break
        quota = min(quota - 1, quota * most // total)
    return max(quota, 1)


@subroutine
def _branch(graph: Adjacency, bundles: np.ndarray, count: int, limit: int, parent: int, source: int) -> int:
    """Add a bundle for each direction that `source` has edges in. Gives the new count of bundles."""
    first, end = graph.starts[source], graph.starts[source + 1]
    while first < end and count < limit:
        direction, own = graph.edges[first] >> ENTITY_BITS, bundles[count]
        last = _group_end(graph, direction, first, end)
        own[PARENT], own[SOURCE], own[DIRECTION], own[FIRST], own[LAST] = parent, source, direction, first, last
        key, length, fan_out = 0, 0, 1
        if parent >= 0:
            key, length, fan_out = bundles[parent, KEY], bundles[parent, LENGTH], bundles[parent, FAN_OUT]
        own[KEY], own[LENGTH], own[FAN_OUT] = _mixed(key, direction), length + 1, min(fan_out * (last - first), 1 << 30)
        first, count = last, count + 1
    return count


@subroutine
def _walk(graph: Adjacency, bundles: np.ndarray, anchor: int, asked: int, hidden: int, longest: int) -> tuple[int, int]:
    """Fill in the bundles of an anchor's paths, the shortest first. Counts those of one edge, and all."""
    begin, direct = 0, _branch(graph, bundles, 0, MOST_BUNDLES // 2, -1, anchor)
    count = direct
    for length in range(2, longest + 1):
        end, limit = count, count + (MOST_BUNDLES - count) // (longest + 1 - length)
        quota = _quota(bundles, begin, end, MOST_STEPS)
        for number in range(quota):  # each bundle's first edge before any second, since the room may run out
            for bundle in range(begin, end, 1 + (end - begin) // (2 * MOST_STEPS)):
                first, last = bundles[bundle, FIRST], bundles[bundle, LAST]
                if number < last - first and count < limit:
                    step = _end(graph, first, last, number, min(quota, last - first))
                    if _may_reach(bundles, bundle, step, asked, hidden):
                        count = _branch(graph, bundles, count, limit, bundle, step)
        begin = end
    return direct, count


@loop
def mine(graph: Adjacency, asked: int, anchors: np.ndarray, longest: int, room: Room, rules: np.ndarray) -> None:
    """Count the paths from some anchors, and those that end in an answer, in a hash table of rules.

    The table starts as 0, as does the room's count of what is found.
    """
    bundles, free = room.bundles, len(rules) // 2 - room.sizes[FOUND]
    for anchor in anchors:
        answers_first, answers_last = _group(graph, anchor, asked)
        for bundle in range(_walk(graph, bundles, anchor, asked, -1, longest)[1]):
            key, first, last = bundles[bundle, KEY], bundles[bundle, FIRST], bundles[bundle, LAST]
            count, support, cases = min(last - first, MOST_MINED_ENDS), 0, 0
            for number in range(count if first != answers_first or last != answers_last else 0):
                end = _end(graph, first, last, number, count)
                if _may_reach(bundles, bundle, end, asked, -1):
                    support, cases = support + _has(graph, answers_first, answers_last, end), cases + 1
            slot = key % len(rules)
            while rules[slot, CASES] and rules[slot, RULE_KEY] != key:
                slot = (slot + 1) % len(rules)
            if cases and (free or rules[slot, CASES]):
                if not rules[slot, CASES]:
                    free, rules[slot, RULE_KEY], step = free - 1, key, bundle
                    for place in range(LONGEST - 1, -1, -1):
                        rules[slot, BODY + place] = -1
                        if place < bundles[bundle, LENGTH]:
                            rules[slot, BODY + place], step = bundles[step, DIRECTION], bundles[step, PARENT]
                rules[slot, SUPPORT] += support
                rules[slot, CASES] += cases
    room.sizes[FOUND] = len(rules) // 2 - free


@subroutine
def _place(room: Room, value: int, limit: int) -> int:
    """A value's place among those found. A new one is added, unless `limit` are found already: then it is -1."""
    at = _mixed(value, 0) >> 8 & ((1 << HASH_BITS) - 1)
    while room.hashed[at] >= 0 and room.found[room.hashed[at], VALUE] != value:
        at = (at + 1) & ((1 << HASH_BITS) - 1)
    place = room.sizes[FOUND]
    if room.hashed[at] < 0 and place < limit:
        room.hashed[at], room.sizes[FOUND] = place, place + 1
        room.found[place, VALUE], room.found[place, HASHED_AT], room.found[place, TALLY] = value, at, 0
        for kind in range(KINDS if place < MOST_FOUND else 0):
            for summary in range(SUMMARIES):
                room.evidence[place, kind, summary] = 0
    return int(room.hashed[at])


@subroutine
def _add(room: Room, place: int, kind: int, support: int, cases: int, discount: float) -> int:
    """Add a rule to a place's evidence. Gives the record that its path should be written to, or -1."""
    confidence, own = support / (cases + SMOOTHING), room.evidence[place, kind]
    own[LARGEST] = max(own[LARGEST], confidence)
    own[SUM] += confidence
    own[DISCOUNTED_SUM] += confidence * discount
    number = room.sizes[RECORDS]
    if place >= room.sizes[RECORDED] or number == len(room.records):
        return -1
    record, room.sizes[RECORDS] = room.records[number], number + 1
    record[CANDIDATE], record[KIND], record[RECORDED_SUPPORT] = place, kind, support
    record[CONFIDENCE_BITS] = int(confidence * CONFIDENCE_SCALE)
    for step in range(LONGEST):
        record[PATH + step] = -1
    return int(number)


@subroutine
def _add_paths(
    graph: Adjacency, rules: RuleIndex, room: Room, count: int, asked: int, hidden: int, given: int, limit: int
) -> None:
    bundles, rules_end = room.bundles, rules.starts[asked + 1]
    for bundle in range(count):
        rule = _first_at_least(rules.keys, bundles[bundle, KEY], rules.starts[asked], rules_end)
        if rule == rules_end or rules.keys[rule] != bundles[bundle, KEY]:
            continue
        first, last, discount = bundles[bundle, FIRST], bundles[bundle, LAST], bundles[bundle, FAN_OUT] ** -0.5
        is_searched = last - first > (MOST_ENDS if limit > given else given)
        for number in range(given if is_searched else last - first):
            end = room.found[number, VALUE] if is_searched else graph.edges[first + number] & ENTITY_MASK
            if (is_searched and (end < 0 or not _has(graph, first, last, end))) or not _may_reach(
                bundles, bundle, end, asked, hidden
            ):
                continue
            place = _place(room, end, limit)
            if place >= 0:
                record, step = (
                    _add(room, place, bundles[bundle, LENGTH] - 1, rules.support[rule], rules.cases[rule], discount),
                    bundle,
                )
                while record >= 0 and step >= 0:
                    room.records[record, PATH + bundles[step, LENGTH] - 1] = (
                        bundles[step, DIRECTION] << ENTITY_BITS | end
                    )
                    end, step = bundles[step, SOURCE], bundles[step, PARENT]


@subroutine
def _add_shared(graph: Adjacency, room: Room, direct: int, anchor: int, asked: int, hidden: int, limit: int) -> None:
    """The rules "those who share this edge with the anchor have that answer", counted over the others who share it."""
    bundles, found, quota = room.bundles, room.found, _quota(room.bundles, 0, direct, MOST_SHARED)
    most = min(
        MOST_SHARERS, SHARERS_IN_ALL // max(1, min(MOST_SHARED, graph.starts[anchor + 1] - graph.starts[anchor]))
    )
    for bundle in range(0, direct, 1 + direct // (2 * MOST_SHARED)):
        direction, first, last = bundles[bundle, DIRECTION], bundles[bundle, FIRST], bundles[bundle, LAST]
        for number in range(min(quota, last - first)):
            shared = _end(graph, first, last, number, min(quota, last - first))
            if not _may_reach(bundles, bundle, shared, asked, hidden):
                continue
            (sharers_first, sharers_last), cases, tallied = _group(graph, shared, direction ^ 1), 0, 0
            sharers = min(most, sharers_last - sharers_first)
            for sharer_number in range(sharers):
                sharer = _end(graph, sharers_first, sharers_last, sharer_number, sharers)
                begin, end = _group(graph, sharer, asked) if sharer != anchor and sharer != shared else (0, 0)
                cases += end > begin
                for answer_number in range(min(MOST_OF_A_RELATION, end - begin)):
                    answer = _end(graph, begin, end, answer_number, min(MOST_OF_A_RELATION, end - begin))
                    place = (
                        _place(room, answer, limit)
                        if answer != anchor and answer != shared and answer != sharer
                        else -1
                    )
                    if place >= 0:
                        if not found[place, TALLY]:
                            room.tallied[tallied], found[place, FIRST_WITNESS], tallied = place, sharer, tallied + 1
                        found[place, TALLY] += 1
            for place in room.tallied[:tallied]:
                kind, support = SHARED_ANSWER if direction == asked else SHARED_EDGE, found[place, TALLY]
                record, found[place, TALLY] = (
                    _add(room, place, kind, support, cases, (sharers_last - sharers_first) ** -0.5),
                    0,
                )
                if record >= 0:
                    room.records[record, PATH] = direction << ENTITY_BITS | shared
                    room.records[record, PATH + 1] = (direction ^ 1) << ENTITY_BITS | found[place, FIRST_WITNESS]
                    room.records[record, PATH + 2] = asked << ENTITY_BITS | found[place, VALUE]


@subroutine
def _first_edges(graph: Adjacency, entity: int, into: np.ndarray) -> int:
    """Copy the first few of an entity's edges in each direction, so that hubs give samples that overlap."""
    first, end, count = graph.starts[entity], graph.starts[entity + 1], 0
    while first < end and count < 4 * MOST_SHARED:
        last = _group_end(graph, graph.edges[first] >> ENTITY_BITS, first, end)
        for edge in range(first, min(last, first + MOST_OF_A_RELATION)):
            into[count], count = graph.edges[edge], count + 1
        first = last
    return count


@subroutine
def _add_mirror(graph: Adjacency, room: Room, anchor: int, asked: int, hidden: int, places: np.ndarray) -> None:
    """The rules "those who share this edge with the candidate answer the anchor", counted over its other answers."""
    found, (first, last), tag = room.found, _group(graph, anchor, asked), 1 << 62  # which tells an edge from an entity
    for number in range(min(MOST_SHARED, last - first)):
        answer = _end(graph, first, last, number, min(MOST_SHARED, last - first))
        for edge in room.tallied[
            : _first_edges(graph, answer, room.tallied) if answer != hidden and answer != anchor else 0
        ]:
            place = _place(room, tag | edge, 2 * MOST_FOUND)
            if place >= 0 and edge & ENTITY_MASK != anchor and edge & ENTITY_MASK != answer:
                found[place, LAST_WITNESS if found[place, TALLY] else FIRST_WITNESS] = answer
                found[place, TALLY] += 1
    for place in places[: len(places) if last > first else 0]:
        candidate = found[place, VALUE] if place >= 0 else -1
        if candidate < 0 or candidate == anchor:
            continue
        is_counted = False  # as one of the anchor's answers
        for number in range(min(MOST_SHARED, last - first) if _has(graph, first, last, candidate) else 0):
            is_counted |= candidate != hidden and candidate == _end(
                graph, first, last, number, min(MOST_SHARED, last - first)
            )
        for edge in room.tallied[: _first_edges(graph, candidate, room.tallied)]:
            tally, direction, shared = _place(room, tag | edge, 0), edge >> ENTITY_BITS, edge & ENTITY_MASK
            support = found[tally, TALLY] - is_counted if tally >= 0 and shared != candidate else 0
            if support > 0:
                begin, end = _group(graph, shared, direction ^ 1)
                record = _add(room, place, MIRROR, support, end - begin - 1, min(MOST_SHARED, last - first) ** -0.5)
                if record >= 0:
                    witness = found[tally, LAST_WITNESS if found[tally, FIRST_WITNESS] == candidate else FIRST_WITNESS]
                    room.records[record, PATH], room.records[record, PATH + 1] = asked << ENTITY_BITS | witness, edge
                    room.records[record, PATH + 2] = (direction ^ 1) << ENTITY_BITS | candidate


@subroutine
def _strength(room: Room, place: int) -> float:
    total = 0.0
    for kind in range(MIRROR):
        total += room.evidence[place, kind, LARGEST] + room.evidence[place, kind, DISCOUNTED_SUM] / 4
    return total


@subroutine
def _choose_more(graph: Adjacency, room: Room, first: int, last: int, given: int, places: np.ndarray) -> None:
    """Fill `places` with those of the best entities that are not given, and not in the group of the known answers."""
    weakest = -1.0
    for place in range(given, room.sizes[FOUND] if len(places) else 0):
        strength, at = _strength(room, place), len(places) - 1
        if strength > weakest and not _has(graph, first, last, room.found[place, VALUE]):
            while at and (places[at - 1] < 0 or _strength(room, places[at - 1]) < strength):
                places[at], at = places[at - 1], at - 1
            places[at] = place
            weakest = -1.0 if places[-1] < 0 else _strength(room, places[-1])


@loop
def gather(
    graph: Adjacency,
    rules: RuleIndex,
    longest: int,
    queries: np.ndarray,
    given: int,
    room: Room,
    candidates: np.ndarray,
    features: np.ndarray,
) -> None:
    """Fill in the features (queries, candidates, FEATURES), which start as 0, of each query's candidates.

    A query is an anchor, a direction, and an answer whose triple is hidden or -1. The first `given` of its candidates
    are given, distinct or -1, and the others are filled in with the entities that have the best evidence.
    """
    bundles, limit = room.bundles, MOST_FOUND if candidates.shape[1] > given else given
    room.sizes[RECORDS], room.sizes[RECORDED] = 0, given if len(room.records) else 0
    for query in range(len(queries)):
        anchor, asked, hidden, places = queries[query, 0], queries[query, 1], queries[query, 2], candidates[query]
        for number in range(len(places)):  # until the end, a candidate's place stands for it
            entity = places[number] if places[number] >= 0 else -1 - number
            places[number] = _place(room, entity, given) if number < given else -1
        (direct, count), (first, last) = (
            _walk(graph, bundles, anchor, asked, hidden, longest),
            _group(graph, anchor, asked),
        )
        _add_paths(graph, rules, room, count, asked, hidden, given, limit)
        _add_shared(graph, room, direct, anchor, asked, hidden, limit)
        _choose_more(graph, room, first, last, given, places[given:])
        _add_mirror(graph, room, anchor, asked, hidden, places)
        for number in range(len(places)):
            place, own = places[number], features[query, number]
            entity = places[number] = max(room.found[place, VALUE], -1) if place >= 0 else -1
            if entity < 0:
                continue
            for kind in range(KINDS):
                for summary in range(SUMMARIES):
                    own[kind * SUMMARIES + summary] = room.evidence[place, kind, summary]
            # The relation's own reverse is a link only where it is a rule. In a symmetric one it is the triple itself.
            own[LINKED] = own[LARGEST] > 0
            for bundle in range(direct):
                is_other = bundles[bundle, DIRECTION] >> 1 != asked >> 1
                if is_other and _has(graph, bundles[bundle, FIRST], bundles[bundle, LAST], entity):
                    own[LINKED] = 1
            (begin, end), itself = _group(graph, entity, asked ^ 1), int(_has(graph, first, last, entity))
            own[IS_ANCHOR], own[COUNT] = entity == anchor, end - begin - itself
            own[DEGREE] = graph.starts[entity + 1] - graph.starts[entity] - itself
            gone = itself + (hidden >= 0 and hidden != entity)
            own[ANCHOR_COUNT] = last - first - gone
            own[ANCHOR_DEGREE] = graph.starts[anchor + 1] - graph.starts[anchor] - gone
        for place in range(room.sizes[FOUND]):
            room.hashed[room.found[place, HASHED_AT]] = -1
        room.sizes[FOUND] = 0
