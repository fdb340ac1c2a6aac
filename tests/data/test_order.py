from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.order import SampleOrder, micro_batches

SIZES = st.lists(st.integers(1, 60), min_size=1, max_size=8)
BATCH, SEED, WINDOW = st.integers(1, 130), st.integers(0, 2**32 - 1), st.integers(1, 20)


def epoch_of(order, batch, epoch):
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    return [pick for step in steps for pick in order.picks(step, range(batch))]


@given(SIZES, BATCH, SEED, WINDOW, st.integers(0, 10**6), st.data())
def test_the_global_batch_is_the_same_for_any_ranks(sizes, batch, seed, window, step, data):
    ranks, device_batch = data.draw(st.integers(1, batch)), data.draw(st.integers(1, batch))
    whole = SampleOrder(sizes, batch, seed, window).picks(step, range(batch))
    passes = [micro_batches(batch, device_batch, ranks, rank) for rank in range(ranks)]
    parts = [
        SampleOrder(sizes, batch, seed, window).picks(step, slots)
        for own in passes
        for slots in own
    ]
    assert [pick for part in parts for pick in part] == whole
    assert all(parts), "an empty pass would hang the other ranks"
    assert len({len(own) for own in passes}) == 1


@given(SIZES, SEED, WINDOW, st.integers(0, 50), st.data())
def test_an_epoch_visits_each_sample_once_but_for_a_remainder(sizes, seed, window, epoch, data):
    batch = data.draw(st.integers(1, sum(sizes)))
    picks = epoch_of(SampleOrder(sizes, batch, seed, window), batch, epoch)
    assert len({(pick.part, pick.row) for pick in picks}) == len(picks)
    assert len(picks) == sum(sizes) - sum(sizes) % batch
    assert all(0 <= pick.row < sizes[pick.part] and pick.epoch == epoch for pick in picks)
    assert all(pick.sample == sum(sizes[: pick.part]) + pick.row for pick in picks)


@given(SEED)
def test_the_remainder_and_the_order_change_between_epochs(seed):
    order = SampleOrder([40, 40, 23], 16, seed, 8)
    epochs = [[pick.sample for pick in epoch_of(order, 16, epoch)] for epoch in range(12)]
    assert len(set(map(tuple, epochs))) == 12
    assert set().union(*epochs) == set(range(103))


@given(SIZES, SEED, st.integers(1, 200))
def test_a_dataset_smaller_than_the_batch_is_repeated_evenly(sizes, seed, extra):
    batch = sum(sizes) + extra
    picks = SampleOrder(sizes, batch, seed, 16).picks(3, range(batch))
    visits = Counter(pick.sample for pick in picks)
    assert len(visits) == sum(sizes) and max(visits.values()) - min(visits.values()) <= 1
    assert len({(pick.sample, pick.epoch) for pick in picks}) == batch, "each has its own crop"


@given(SIZES, BATCH, SEED, WINDOW, st.integers(0, 500), st.data())
def test_prefetching_covers_what_a_rank_reads(sizes, batch, seed, window, step, data):
    start = data.draw(st.integers(0, batch - 1))
    slots = range(start, data.draw(st.integers(start + 1, batch)))
    order = SampleOrder(sizes, batch, seed, window)
    assert {pick.part for pick in order.picks(step, slots)} <= set(order.parts_in_use(step, slots))


def test_a_rank_reads_about_its_share_of_the_shards():
    order = SampleOrder([100] * 640, 256, 0, 64)
    steps = range(order.steps_per_epoch)
    touched = {pick.part for step in steps for pick in order.picks(step, range(32))}
    assert len(touched) <= 640 / 8 + 1
