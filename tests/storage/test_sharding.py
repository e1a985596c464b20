"""Where entities go, and the files that hold them."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigkge.location import Location
from bigkge.storage.arrays import DamagedFile, StoredFile, open_arrays, write_arrays
from bigkge.storage.sharding import MAX_ENTITIES, Sharding


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.integers(1, 40), st.integers(0, 200), st.integers(0, 2**62 - 1))
def test_every_entity_has_one_place_and_shards_are_even(shards, more, seed):
    sharding = Sharding(shards + more, shards, seed)
    ids = [sharding.ids(shard) for shard in range(shards)]
    assert sorted(np.concatenate(ids)) == list(range(sharding.entities))
    assert {len(part) for part in ids} <= {sharding.rows, sharding.rows - 1}
    for shard, part in enumerate(ids):
        owners, rows = sharding.locate(part)
        assert set(owners) == {shard}
        assert rows.tolist() == list(range(len(part)))


def test_the_largest_ids_keep_their_place_as_int32():
    sharding, ids = Sharding(MAX_ENTITIES, 2048, 1), np.arange(MAX_ENTITIES - 3000, MAX_ENTITIES, dtype=np.int32)
    assert np.array_equal(sharding.ids_at(*sharding.locate(ids)), ids)


def test_a_regular_pattern_of_ids_is_spread_over_the_shards():
    counts = np.bincount(Sharding(80_000, 8, 0).locate(np.arange(0, 80_000, 8))[0])
    assert 1100 < counts.min() <= counts.max() < 1400


ARRAYS = {"table": np.arange(12, dtype=np.float32).reshape(3, 4).T, "a/b": np.array(7), "none": np.empty((0, 3))}


@pytest.fixture
def stored(tmp_path):
    return StoredFile("arrays.h5", write_arrays(tmp_path / "arrays.h5", ARRAYS.items()))


def test_arrays_come_back_as_they_were_written(tmp_path, stored):
    with open_arrays(Location.of(tmp_path), stored) as file:
        for name, array in ARRAYS.items():
            np.testing.assert_array_equal(file.read(name), array, strict=True)
        assert (file.names("a"), file.names("absent")) == (["b"], [])


def change_a_value(path):
    with h5py.File(path, "r+") as file:
        file["table"][1, 1] += 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (change_a_value, "does not match its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "corrupt"),
        (lambda path: write_arrays(path, [("table", np.ones(3))]), "not the file that the manifest names"),
        (lambda path: path.unlink(), "missing"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, stored, damage, cause):
    damage(tmp_path / stored.name)
    with pytest.raises(DamagedFile, match=f"arrays.h5 is .*{cause}"), open_arrays(Location.of(tmp_path), stored) as f:
        f.read("table")
