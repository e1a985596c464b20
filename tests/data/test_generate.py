import numpy as np
import pytest

from bigkge.data.dataset import SPLITS, Dataset
from bigkge.data.generate import generate
from bigkge.data.summary import describe
from bigkge.errors import UserError
from bigkge.location import Location


def generated(path, **sizes):
    generate(Location.of(path), **sizes)
    dataset = Dataset.open(Location.of(path))
    return [np.concatenate([np.empty((0, 3), np.int64), *dataset.batches(split)]) for split in SPLITS]


@pytest.mark.parametrize(
    ("entities", "triples", "relations", "hub"),
    [(2, 1, 1, 0), (2, 2, 1, 0), (7, 126, 3, 0), (50, 2400, 1, 0), (5000, 300, 20, 0), (999, 9000, 500, 3000)],
)
def test_triples_are_distinct_and_as_many_as_asked_for(tmp_path, monkeypatch, entities, triples, relations, hub):
    monkeypatch.setattr("bigkge.data.generate.PART_ROWS", 500)
    splits = generated(tmp_path / "g", entities=entities, triples=triples, relations=relations, hub=hub)
    whole = np.concatenate(splits)
    assert len(np.unique(whole, axis=0)) == len(whole) == triples
    assert len(splits[1]) == len(splits[2]) == triples // 20
    assert (whole[:, 0] != whole[:, 2]).all()
    assert not hub or np.bincount(whole[:, 0]).max() == hub


def test_the_graph_is_skewed_and_train_predicts_test(tmp_path):
    train, _, test = generated(tmp_path / "g", entities=2000, triples=40_000)
    degrees = np.bincount(train[:, 0], minlength=2000)
    assert degrees.min() > 0
    assert degrees.max() > 10 * np.median(degrees)
    # Heads that share tails in train vote for each other's tails.
    links = np.zeros((2000, 20 * 2000), np.float32)
    links[train[:, 0], train[:, 1] * 2000 + train[:, 2]] = 1
    alike = links[test[:100, 0]] @ links.T
    votes = np.stack([like @ links.reshape(2000, 20, 2000)[:, r] for like, r in zip(alike, test[:100, 1], strict=True)])
    ranks = (votes >= votes[np.arange(100), test[:100, 2], None]).sum(axis=1)
    assert (1 / ranks).mean() > 0.15


def test_a_seed_repeats_the_graph(tmp_path):
    out = Location.of(tmp_path)
    a, b, c = (generate(out / str(n), entities=50, triples=500, seed=seed) for n, seed in enumerate([1, 1, 2]))
    assert a["fingerprint"] == b["fingerprint"] != c["fingerprint"]
    assert "450 train, 25 valid, 25 test" in describe(a)


def test_only_the_default_shares_are_capped(tmp_path):
    summary = generate(Location.of(tmp_path / "g"), entities=9000, triples=300_000, test=0.1)
    assert summary["triples"] == {"train": 260_000, "valid": 10_000, "test": 30_000}


@pytest.mark.parametrize(
    "size", [{"entities": 1}, {"triples": 0}, {"triples": 10**6}, {"relations": 0}, {"hub": 99}, {"valid": 0.99}]
)
def test_impossible_sizes_are_refused(tmp_path, size):
    with pytest.raises(UserError, match=f"--{next(iter(size))}"):
        generate(Location.of(tmp_path / "g"), **{"entities": 10, "triples": 50, **size})
