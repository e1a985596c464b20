import pytest
import torch

from bigkge.training.dropout import ChunkDropout


@pytest.mark.parametrize("share", [0.1, 0.3, 0.9])
def test_a_share_is_dropped_and_the_rest_make_up_for_it(share):
    dropped = ChunkDropout("cpu").seeded([1, 2, 3])(torch.ones(3, 301, 111), share)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - share)])
    assert (dropped == 0).float().mean() == pytest.approx(share, abs=0.005)


def test_a_chunks_mask_follows_from_its_own_seed_and_differs_at_each_use():
    together, alone = ChunkDropout("cpu").seeded([5, 6]), ChunkDropout("cpu").seeded([6])
    first, second = (together(torch.ones(2, 9, 7), 0.5) for _ in range(2))
    assert torch.equal(first[1:], alone(torch.ones(1, 9, 7), 0.5))
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first, second)
