from hypothesis import given
from hypothesis import strategies as st

from ray_ddp.config import Config
from ray_ddp.loop.cadence import Cadence
from ray_ddp.startup.settings import resolve_config
from tests.engine.workloads import awkward

some = st.integers(1, 12)


def cadence_of(steps_per_epoch, **settings):
    return Cadence.of(resolve_config(Config(**settings), awkward), steps_per_epoch)


def test_a_run_cut_short_in_its_second_epoch():
    cadence = cadence_of(7, epochs=3, max_steps=12, log_every=5, checkpoint_every=4)
    steps = range(1, 13)
    assert list(filter(cadence.evaluates, steps)) == [7, 12]
    assert list(filter(cadence.logs, steps)) == [5, 7, 10, 12]
    assert list(filter(cadence.saves, steps)) == [4, 7, 8, 12]
    assert list(filter(cadence.is_over, steps)) == [12]
    assert [cadence.epoch(step) for step in (1, 7, 8)] == [1, 1, 2]
    assert cadence.total_steps == 21
    assert [cadence.evaluation_due(*pair) for pair in ((0, 0), (7, 0), (7, 7))] == [0, 1, 0]


def test_patience_ends_a_run():
    cadence = cadence_of(7, early_stop_patience=2)
    assert [cadence.is_over(7, stale) for stale in (1, 2)] == [False, True]


@given(some, some, st.none() | some, some, st.none() | some)
def test_the_next_action_skips_none(length, epochs, max_steps, log_every, checkpoint_every):
    periods = {"log_every": log_every, "checkpoint_every": checkpoint_every}
    cadence = cadence_of(length, epochs=epochs, max_steps=max_steps, **periods)
    acting = [n for n in range(1, cadence.last_step + 1) if cadence.logs(n) or cadence.saves(n)]
    for step in range(cadence.last_step):
        assert cadence.next_action(step) == min(n for n in acting if n > step)
