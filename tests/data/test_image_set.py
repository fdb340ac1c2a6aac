"""The hold-out and the overlap check that every command shares."""

from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.image_set import ImageSet, Sample, count_shared
from pipeline.io.storage import Location


def hold_out(images, most=1000):
    """`images` has the checksum and the classes of each."""
    samples = [
        Sample(f"{n}.jpg", categories=tuple(sorted(classes)), checksum=f"{checksum:04d}")
        for n, (checksum, classes) in enumerate(images)
    ]
    parts = ImageSet("train", Location("/"), "", samples).hold_out(most)
    return [part.samples() for part in parts]


@given(st.lists(st.tuples(st.integers(0, 30), st.sets(st.sampled_from("abcd")))))
def test_a_hold_out_shares_no_image_with_training_and_takes_no_class_from_it(images):
    train, val = hold_out(images)
    assert not {each.checksum for each in train} & {each.checksum for each in val}
    assert {name for each in train for name in each.categories} == {
        name for _, classes in images for name in classes
    }
    assert sum(bool(each.categories) for each in train + val) == sum(bool(c) for _, c in images)


def test_each_class_gives_a_fifth_or_its_share_of_the_limit():
    images = [(n, "a" if n < 80 else "b") for n in range(100)]
    for most, expected in ((1000, "a" * 16 + "b" * 4), (5, "aaaab")):
        assert "".join(each.label for each in hold_out(images, most)[1]) == expected


def test_each_validation_copy_of_a_training_image_counts_once():
    assert count_shared(iter("aabc"), iter("abbx")) == 3
