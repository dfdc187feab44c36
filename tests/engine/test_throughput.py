from unittest import mock

from ray_ddp.checkpoint.clock import Due
from ray_ddp.loop.callbacks.throughput import Throughput
from ray_ddp.loop.sync_point import Interval
from ray_ddp.report.diagnosis import StepTimes


def test_a_pause_does_not_count_as_training():
    run, throughput, compute = mock.Mock(summary={}), Throughput(True, True, 0, 0), 0.0
    run.world.size, run.world.gather = 1, lambda value: [value]
    run.cadence.last_step = 15
    throughput.on_start(run)
    for number, seconds in enumerate([2.0, 900.0, 2.0]):
        compute += seconds
        steps, times = range(5 * number, 5 * number + 5), StepTimes(50 * number + 50, 0, compute, 0)
        run.cadence.logs.return_value = number == 2
        throughput.after_sync(
            run, Interval(steps, seconds, [], times, times, Due.NO, False, seconds > 9, None)
        )
    throughput.on_end(run)
    assert (run.summary["samples_per_second"], run.summary["compute_ms"]) == (25, 400)
    run.log.assert_any_call("samples_per_second", 25)
