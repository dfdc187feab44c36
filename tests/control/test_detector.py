import math

import pytest

from ray_ddp.launch.control.detector import WorkerStatus, detect_fault
from ray_ddp.launch.control.messages import Join

NOW, TIMEOUT = 1000.0, 10.0


def worker(rank, silent=0.0, stalled=0.0, **more):
    joined = Join(1, rank, f"h{rank}", 100 + rank)
    return WorkerStatus(joined, NOW - silent, NOW - stalled, **{"extra_seconds": 0.0} | more)


def reason(workers, timeout=TIMEOUT, training=True):
    fault = detect_fault(workers, NOW, timeout, training)
    return fault and fault.reason


@pytest.mark.parametrize(
    "workers",
    [
        [],
        [worker(0), worker(1, silent=10)],
        [worker(0, stalled=10), worker(1, stalled=500)],
        [worker(0, stalled=39), worker(1, stalled=39, extra_seconds=30)],
        [worker(0, stalled=1e9, extra_seconds=math.inf)],
        [worker(0), worker(1, silent=500, reported=True, connected=False)],
    ],
    ids=["nobody", "at the limit", "one advances", "extended", "set-up", "left in order"],
)
def test_no_fault(workers):
    assert reason(workers) is None


def test_a_closed_connection_is_a_crash_even_without_a_timeout():
    dead = worker(1, connected=False)
    fault = detect_fault([worker(0), dead], NOW, None, True)
    assert fault.reason == "rank 1 on host h1 was lost"


def test_silence_is_allowed_longer_in_set_up_and_for_ever_without_a_timeout():
    frozen = [worker(0), worker(1, silent=11)]
    assert reason(frozen) == "rank 1 on host h1 has not responded for 11 s"
    assert reason(frozen, training=False) is None
    assert "for 31 s" in reason([worker(0, silent=31)], training=False)
    assert reason([worker(0, silent=1e9, stalled=1e9)], timeout=None) is None


def test_the_stuck_rank_is_the_one_that_the_others_wait_for():
    ranks = [worker(n, stalled=11, collectives=count) for n, count in enumerate((8, 7, 8))]
    assert reason(ranks) == "rank 1 on host h1 has been stuck for 11 s"
    ranks[1].collectives = 8
    assert reason(ranks) == "all ranks have been stuck for 11 s"


def test_a_rank_that_may_be_frozen_is_waited_for_rather_than_blaming_another():
    assert reason([worker(0, stalled=11), worker(1, stalled=11, silent=6, collectives=1)]) is None


def test_lost_contact_gives_the_real_cause_a_moment_to_show():
    def missing_a_peer(seconds):
        return worker(0, reported=True, lost_contact=(NOW - seconds, "reset"))

    assert reason([missing_a_peer(0.5), worker(1)]) is None
    assert reason([missing_a_peer(0.5), worker(1, connected=False)]) == "rank 1 on host h1 was lost"
    assert reason([missing_a_peer(2), worker(1, silent=6)]) == "rank 1 on host h1 was lost"
    assert reason([missing_a_peer(2), worker(1)]) == "rank 0 on host h0 lost contact (reset)"
