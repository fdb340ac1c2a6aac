import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.shards.read import Part, Subset

SIZES = st.lists(st.integers(1, 80), min_size=1, max_size=6)


def subset(sizes):
    return Subset(
        None, tuple(Part(shard, range(size), None) for shard, size in enumerate(sizes)), ()
    )


def members(view):
    listed = [(part.shard, row) for part in view.parts for row in part.rows]
    assert len(listed) == len(set(listed)) == len(view)
    return set(listed)


@pytest.mark.parametrize(
    ("sizes", "held"), [([2], 1), ([20, 9], 1), ([500, 500], 20), ([1000] * 300, 5000)]
)
def test_the_hold_out_is_two_percent_within_limits(sizes, held):
    train, val = map(members, subset(sizes).hold_out(searched=0))
    assert (len(val), len(train | val), len(train & val)) == (held, sum(sizes), 0)


@given(SIZES, st.integers(0, 99), st.lists(st.floats(0.01, 1), min_size=2, max_size=2).map(sorted))
def test_a_smaller_fraction_lies_within_a_larger_one(sizes, seed, shares):
    small, large = (members(subset(sizes).fraction(share, seed)) for share in shares)
    assert small <= large <= members(subset(sizes))
    assert len(small) == max(1, round(shares[0] * sum(sizes)))


def test_another_seed_keeps_other_images():
    whole = subset([100] * 5)
    assert members(whole.fraction(0.2, 0)) != members(whole.fraction(0.2, 1))
