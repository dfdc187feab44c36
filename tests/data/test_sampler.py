import collections

from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from ray_ddp.data.sampler import Batching, StepSampler, evaluation_rounds

batchings = st.builds(Batching, st.integers(1, 200), st.integers(1, 70), st.integers(1, 70))


def dealt(batching, workers, seed=3, epoch=0):
    found = []
    for rank in range(workers):
        sampler = StepSampler(batching, rank, workers, seed)
        sampler.set_epoch(epoch)
        found += [(m.step, m.slot, m.indices.tolist(), rank) for m in sampler]
        assert len(sampler) == len(list(sampler))
    return sorted(found)


def order(*arguments, **more):
    return [index for _, _, indices, _ in dealt(*arguments, **more) for index in indices]


@given(batchings, st.integers(1, 9), st.integers(0, 3))
def test_each_sample_once_an_epoch(batching, workers, epoch):
    assert sorted(order(batching, workers, epoch=epoch)) == list(range(batching.samples))


@given(batchings, st.integers(2, 9))
def test_micro_batches_do_not_depend_on_the_workers(batching, workers):
    assert [m[:3] for m in dealt(batching, workers)] == [m[:3] for m in dealt(batching, 1)]


@given(batchings)
def test_micro_batches_are_even_and_never_a_lone_sample(batching):
    sizes = collections.defaultdict(list)
    for step, _, indices, _ in dealt(batching, 1):
        sizes[step].append(len(indices))
    least = min(2, batching.samples, batching.batch_size, batching.micro_batch_size)
    most = 3 if batching.micro_batch_size == 2 else batching.micro_batch_size
    for parts in sizes.values():
        assert least <= min(parts) <= max(parts) <= min(most, min(parts) + 1)


def test_orders_differ_by_epoch_and_by_seed():
    batching = Batching(100, 10, 5)
    orders = {tuple(order(batching, 2, seed, epoch)) for seed in range(5) for epoch in range(5)}
    assert len(orders) == 25


def test_seed_zero_is_the_order_of_torchs_own_sampler():
    theirs = DistributedSampler(range(100), num_replicas=1, rank=0)
    theirs.set_epoch(4)
    assert order(Batching(100, 10, 5), 2, seed=0, epoch=4) == list(theirs)
    assert issubclass(StepSampler, DistributedSampler)


@given(batchings, st.integers(1, 9))
def test_evaluation_takes_each_sample_once_and_in_order(batching, workers):
    ranks = [evaluation_rounds(batching, rank, workers) for rank in range(workers)]
    taken = [m for turn in zip(*ranks, strict=True) for m in turn if m]
    assert [index for m in taken for index in m.indices] == list(range(batching.samples))
    last = batching.samples % batching.batch_size or batching.batch_size
    least = min(2, batching.batch_size, batching.micro_batch_size, last)
    assert min(len(m.indices) for m in taken) >= least
