import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ray_ddp.data.lengths import Lengths
from ray_ddp.data.sampler import Batching, StepSampler, evaluation_rounds

lengths = st.lists(st.integers(1, 500), min_size=1, max_size=150).map(np.array)


def micro_batches(values, batching, workers, grouped=True):
    found = []
    for rank in range(workers):
        sampler = StepSampler(batching, rank, workers, seed=0)
        sampler.lengths = Lengths(values) if grouped else None
        found += [(each.step, each.slot, each.indices.tolist(), rank) for each in sampler]
    return sorted(found)


@given(lengths, st.integers(1, 70), st.integers(1, 40), st.integers(2, 5), st.booleans())
def test_steps_keep_their_samples_and_workers_change_no_group(values, batch, micro, workers, row):
    batching = Batching(len(values), batch, micro, consecutive=row)
    grouped, plain = (
        micro_batches(values, batching, workers),
        micro_batches(values, batching, 1, False),
    )
    assert [each[:3] for each in grouped] == [e[:3] for e in micro_batches(values, batching, 1)]
    samples = [
        sorted((step, n) for step, _, part, _ in cut for n in part) for cut in (grouped, plain)
    ]
    assert samples[0] == samples[1]
    sizes = [len(part) for _, _, part, _ in grouped]
    assert max(sizes) <= (3 if micro == 2 else micro)
    assert min(sizes) >= min(2, micro, batch, len(values))


def test_the_slowest_worker_pads_far_less():
    values = np.random.default_rng(0).lognormal(2.6, 0.5, 6400).astype(int) + 1

    def slowest(grouped):
        tokens = np.zeros((100, 2))
        for step, _, part, rank in micro_batches(values, Batching(6400, 64, 32), 2, grouped):
            tokens[step, rank] += len(part) * values[part].max()
        return tokens.max(1).sum()

    assert slowest(True) < 1.3 * values.sum() / 2 < 0.6 * slowest(False)


@given(lengths, st.integers(1, 70), st.integers(1, 40), st.integers(1, 4))
def test_validation_has_each_sample_once_and_in_its_own_batch(values, batch, micro, workers):
    batching = Batching(len(values), batch, micro)
    ranks = [evaluation_rounds(batching, n, workers, Lengths(values)) for n in range(workers)]
    parts = [each.indices for rank in ranks for each in rank if each]
    assert sorted(np.concat(parts)) == list(range(len(values)))
    assert all(len(set(part // batch)) == 1 for part in parts)
