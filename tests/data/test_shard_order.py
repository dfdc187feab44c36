"""The order over blocks, and the lazy shuffle of very large sets."""

import tracemalloc

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_ddp.data.permutation import LazyOrder
from ray_ddp.data.sampler import MAX_LISTED_SAMPLES, Batching, StepSampler
from ray_ddp.data.shards.layout import Layout, block_bytes
from ray_ddp.data.shards.order import BlockOrder


def layout_of(rows, sample_bytes=100):
    return Layout(np.array(rows), np.array(rows) * sample_bytes)


def uneven(blocks, most):
    return layout_of(np.random.default_rng(0).integers(1, most, blocks))


layouts = st.one_of(
    st.lists(st.sampled_from([1, 2, 3, 50, 3000]), min_size=1, max_size=40).map(layout_of),
    st.builds(uneven, st.integers(500, 900), st.integers(2, 40)),
)


@settings(max_examples=40)
@given(layouts, st.none() | st.integers(0, 2**63 - 1), st.floats(0, 0.999), st.integers(1, 300))
def test_any_slice_is_that_of_one_permutation_and_knows_its_blocks(layout, key, share, size):
    whole = BlockOrder(layout, key)[:]
    assert np.array_equal(np.sort(whole), np.arange(layout.samples))
    assert key is not None or np.array_equal(whole, np.sort(whole))
    start, order = int(share * layout.samples), BlockOrder(layout, key)
    assert np.array_equal(order[start : start + size], whole[start : start + size])
    owners = np.repeat(np.arange(len(layout)), layout.rows)[whole]
    now, later = set(owners[start : start + size]), set(owners[start:])
    assert now <= set(order.blocks(start, start + size, 0)) <= later
    assert len(set(order.blocks(start, start + size, 0)) - now) <= layout.lanes
    assert now <= set(order.blocks(start, start + size, layout.window)) <= later


def test_sorted_classes_are_in_every_stretch_and_a_block_is_read_once():
    layout = uneven(2000, 200)
    for key in range(3):
        whole = BlockOrder(layout, key)[:]
        stretches = whole[: len(whole) // 1000 * 1000].reshape(-1, 1000)
        counts = np.array([np.bincount(s * 10 // layout.samples) for s in stretches])
        assert counts.min() > 70 and counts.max() < 130  # a full shuffle's are 100 +- 30
        order, held, fetched = BlockOrder(layout, key), set(), 0
        for start in range(0, layout.samples, 1000):
            wanted = set(order.blocks(start, start + 1000, layout.window))
            assert layout.sizes[list(wanted)].sum() < 2.2 * layout.window
            fetched, held = fetched + len(wanted - held), wanted
        assert len(layout) <= fetched < 1.05 * len(layout)


def test_equal_blocks_are_not_replaced_all_at_once():
    layout = layout_of([100] * 1200)
    blocks = BlockOrder(layout, 1)[:] // 100
    firsts = np.sort(np.unique(blocks, return_index=True)[1])[layout.lanes :]
    assert np.bincount(firsts // 500).max() < layout.lanes / 2


def test_each_sample_is_as_likely_at_each_position():
    counts = np.zeros((5, 5))
    for key in range(400):
        counts[np.arange(5), LazyOrder(5, key * 7919)[:]] += 1
    assert counts.min() > 55 and counts.max() < 105


def test_a_billion_samples_are_planned_in_little_memory():
    layout = layout_of(np.full(500_000, 2000), 1000)
    tracemalloc.start()
    found = BlockOrder(layout, 5)[999_000_000:999_001_024]
    sampler = StepSampler(Batching(10**9, 1024, 1024), 0, 1, seed=0)
    sampler.start_at(900_000)
    drawn = next(iter(sampler)).indices
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    for indices in (found, drawn):
        assert len(set(indices)) == 1024 and len(set(indices // 10**8)) == 10


def test_a_set_up_to_the_limit_keeps_torchs_shuffle():
    sampler = StepSampler(Batching(1000, 10, 10), 0, 1, seed=0)
    expected = torch.randperm(1000, generator=torch.Generator().manual_seed(0))
    assert sampler.order().tolist() == expected.tolist()
    assert MAX_LISTED_SAMPLES == 33_554_432


def test_the_stored_format_of_the_order():
    """Runs that are stored depend on these values. They must never change."""
    rows = 1 + np.arange(3000) * 7 % 50
    order = BlockOrder(layout_of(rows), 12345)
    assert [*order[:4], *order[70_000:70_002]] == [14701, 28651, 59443, 12093, 76297, 61168]
    assert BlockOrder(layout_of([5, 1, 3]), 1)[:].tolist() == [1, 8, 3, 4, 6, 2, 7, 0, 5]
    sampler = StepSampler(Batching(10**9, 4, 4), 0, 1, seed=3)
    assert next(iter(sampler)).indices.tolist() == [562928450, 58226692, 944548851, 435010832]
    totals = (10**5, 10**8, 10**11, 10**14)
    assert [block_bytes(total) for total in totals] == [1 << 12, 1 << 18, 1 << 20, 1 << 28]
    shapes = ((10, 1), (3000, 1), (10**4, 1), (10**4, 4 << 20), (10**4, 1 << 30))
    assert [layout_of([1] * n, size).lanes for n, size in shapes] == [10, 125, 256, 64, 24]
