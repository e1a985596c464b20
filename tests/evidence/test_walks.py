"""The walks, on graphs too small to meet a cap, against paths that are listed one by one."""

from collections import Counter, defaultdict

import numpy as np
import pytest

from bigkge.evidence import adjacency, rules
from bigkge.evidence.adjacency import MappedGraph, write_adjacency
from bigkge.kernels import build_failure, using_kernels, walks
from tests.storage.bucketed import ENTITIES, RELATIONS, bucket

DIRECTIONS = 2 * RELATIONS


def sparse_graph(folder, seed, shards=3, memory=1 << 30, triples=60):
    """Triples among 25 entities, with self-loops and pairs that are linked twice; their edges; and their file."""
    random = np.random.default_rng(seed)
    ids = random.choice(ENTITIES, 25, replace=False)
    train = np.unique(
        np.stack([random.choice(ids, triples), random.integers(3, size=triples), random.choice(ids, triples)], 1),
        axis=0,
    )
    buckets = bucket(folder, {"train": train, "valid": train[:0], "test": train[:0]}, shards)
    write_adjacency(folder / "graph", buckets, memory)
    edges = defaultdict(set)
    for head, relation, tail in train.tolist():
        edges[head].add((2 * relation, tail))
        edges[tail].add((2 * relation + 1, head))
    return edges, MappedGraph(folder / "graph", memory)


def simple_paths(edges, visited, longest, body=()):
    for direction, end in edges[visited[-1]] if len(body) < longest else ():
        if end not in visited:
            yield (*body, direction), (*visited, end)
            yield from simple_paths(edges, (*visited, end), longest, (*body, direction))


def ends(edges, entity, direction):
    return {end for own, end in edges[entity] if own == direction}


def mined(graph, longest):
    return rules.Rules.joined(rules.mine(graph, range(DIRECTIONS), DIRECTIONS, longest), DIRECTIONS, longest)


def as_dict(found):
    rows = found.table.tolist()
    return {(row[-1], *(step for step in row[walks.BODY : -1] if step >= 0)): tuple(row[1:3]) for row in rows}


@pytest.mark.parametrize(("shards", "memory"), [(1, 1 << 30), (4, 900)])
def test_the_adjacency_has_every_triple_both_ways_whatever_the_memory(tmp_path, shards, memory):
    edges, graph = sparse_graph(tmp_path, 0, shards, memory)
    starts, words = graph.adjacency
    for entity in range(ENTITIES):
        assert [divmod(word, 1 << 32) for word in words[starts[entity] : starts[entity + 1]].tolist()] == sorted(
            edges[entity]
        )
    assert graph.anchors(1).tolist() == [entity for entity in sorted(edges) if ends(edges, entity, 1)]


@pytest.mark.parametrize(("seed", "longest"), [(0, 2), (1, 3), (2, 4)])
def test_a_rules_support_and_cases_are_its_simple_paths_from_the_anchors(tmp_path, seed, longest):
    edges, graph = sparse_graph(tmp_path, seed, triples=60 if longest < 4 else 36)
    cases, support = Counter(), Counter()
    for anchor in list(edges):
        for asked in {direction for direction, _ in edges[anchor]}:
            for body, visited in simple_paths(edges, (anchor,), longest):
                if body != (asked,):
                    cases[asked, *body] += 1
                    support[asked, *body] += visited[-1] in ends(edges, anchor, asked)
    expected = {rule: (support[rule], cases[rule]) for rule in cases if support[rule] >= rules.LEAST_SUPPORT}
    assert as_dict(mined(graph, longest)) == expected != {}
    assert build_failure() is None


def plain_evidence(edges, found, anchor, asked, candidate):
    """The confidences of each kind of evidence."""
    kinds, answers = [[] for _ in range(walks.KINDS)], ends(edges, anchor, asked)
    for body, visited in simple_paths(edges, (anchor,), 3):
        if visited[-1] == candidate and (asked, *body) in found:
            support, cases = found[asked, *body]
            kinds[len(body) - 1].append(support / (cases + 5))
    for direction, shared in edges[anchor]:
        sharers = [
            other for other in ends(edges, shared, direction ^ 1) - {anchor, shared} if ends(edges, other, asked)
        ]
        support = sum(candidate in ends(edges, other, asked) - {other} for other in sharers)
        if support and len({anchor, shared, candidate}) == 3:
            kinds[walks.SHARED_ANSWER if direction == asked else walks.SHARED_EDGE].append(support / (len(sharers) + 5))
    for direction, shared in edges[candidate]:
        sharers = ends(edges, shared, direction ^ 1) - {candidate}
        if (support := len(sharers & answers - {anchor, shared})) and len({anchor, shared, candidate}) == 3:
            kinds[walks.MIRROR].append(support / (len(sharers) + 5))
    return kinds


@pytest.mark.parametrize(("seed", "kernels"), [(0, "tuned"), (3, "tuned"), (4, "reference")])
def test_a_candidates_features_are_its_evidence_without_its_own_triple(tmp_path, seed, kernels):
    edges, graph = sparse_graph(tmp_path, seed)
    found, entities = mined(graph, 3), sorted(edges)
    queries = np.array([[anchor, asked, -1] for anchor in entities[:8] for asked in (0, 3)])
    candidates = np.tile([*entities, -1], (len(queries), 1))
    features = np.zeros((*candidates.shape, walks.FEATURES), np.float32)
    with using_kernels(kernels):
        walks.gather(
            graph.adjacency, found.index, 3, queries, candidates.shape[1], walks.Room.make(), candidates, features
        )
    assert (candidates == [*entities, -1]).all() and features[..., walks.SUMMARIES : 3 * walks.SUMMARIES].any(
        (0, 1)
    ).all()
    for (anchor, asked, _), rows in zip(queries.tolist(), features, strict=True):
        for candidate, own in zip(entities, rows, strict=False):
            kinds = plain_evidence(edges, as_dict(found), anchor, asked, candidate)
            expected = [[max(kind, default=0), sum(kind)] for kind in kinds]
            np.testing.assert_allclose(own[: walks.LINKED].reshape(walks.KINDS, -1)[:, :2], expected, atol=1e-5)
            others = {end for direction, end in edges[anchor] if direction // 2 != asked // 2}
            assert own[walks.LINKED] == (candidate in others or bool(kinds[0]))
            assert own[walks.COUNT] == len(ends(edges, candidate, asked ^ 1) - {anchor})
            assert own[walks.ANCHOR_COUNT] == len(ends(edges, anchor, asked) - {candidate})


def test_more_candidates_are_new_answers_with_evidence_and_have_the_features_that_they_would_be_given(tmp_path):
    edges, graph = sparse_graph(tmp_path, 0)
    index, queries = mined(graph, 3).index, np.array([[anchor, 0, -1] for anchor in sorted(edges)])

    def gathered(candidates, given):
        features = np.zeros((*candidates.shape, walks.FEATURES), np.float32)
        walks.gather(graph.adjacency, index, 3, queries, given, walks.Room.make(), candidates, features)
        return features

    features = gathered(more := np.full((len(queries), 4), -1), 0)
    assert (more >= 0).mean() > 0.5 and features[more >= 0][:, : walks.LINKED].any(1).all()
    assert not any(
        {anchor, *ends(edges, anchor, 0)} & set(own) for (anchor, _, _), own in zip(queries, more, strict=True)
    )
    np.testing.assert_allclose(gathered(more.copy(), 4), features, atol=1e-6)


def test_a_hub_gives_a_bounded_sample_and_rules_come_from_a_sample_of_anchors(tmp_path, monkeypatch):
    for name in ("MOST_ANCHORS", "FEWEST_ANCHORS"):
        monkeypatch.setattr(adjacency, name, 10)
    train = np.array([[entity, relation, 0] for entity in range(1, ENTITIES) for relation in (0, 1)])
    write_adjacency(
        tmp_path / "graph", bucket(tmp_path, {"train": train, "valid": train[:0], "test": train[:0]}, 2), 1 << 30
    )
    found = as_dict(mined(graph := MappedGraph(tmp_path / "graph", 1 << 30), 2))
    assert 3 < len(graph.anchors(0)) < 20 and found[0, 2] == (len(graph.anchors(0)),) * 2
    assert found[1, 3] == (walks.MOST_MINED_ENDS,) * 2 and ENTITIES > walks.MOST_MINED_ENDS + 1
