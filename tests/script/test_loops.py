"""Own loops end as the unchanged ones do: on any workers, and across stops."""

import contextlib
import functools

import pytest

from tests.processes import run_ranks
from tests.script import plain
from tests.script.loops import CASES

# Each launch has its workers, its micro-batch size, and the step at which it stops.
JOURNEYS = {
    "unbroken": [(2, None, None)],
    # The last launch finds the run finished, and must give the script its variables again.
    "resumed": [(2, None, 2), (3, 3, 6), (1, None, None), (1, None, None)],
}
SLOW = ("resumed",)


def train_all(journey, number):
    _, micro, stop = JOURNEYS[journey][number]
    for name, case in CASES.items():
        plain.fit(case, name, micro_batch_size=micro, max_steps=stop)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(journey):
        with contextlib.chdir(path := tmp_path_factory.mktemp("loops")):
            for number, (workers, _, _) in enumerate(JOURNEYS[journey]):
                print(run_ranks(workers, journey, number, target=train_all))
        return path

    return train


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "journey", [pytest.param(j, marks=[pytest.mark.slow] * (j in SLOW)) for j in JOURNEYS]
)
def test_a_loop_ends_as_it_did(trained, journey, name):
    plain.assert_same(plain.result(trained(journey), name), plain.plainly(CASES[name]))
