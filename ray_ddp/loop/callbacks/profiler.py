"""--profile: a torch profiler trace of a few warm steps."""

import tempfile
from pathlib import Path

import torch

from ray_ddp.loop.run import BuiltInCallback, Run
from ray_ddp.loop.sync_point import WARM_UP_STEPS

PROFILED_STEPS = 10


class Profiler(BuiltInCallback):
    """Writes profile/rank-N.json, in Chrome's trace format, when the launch ends."""

    def __init__(self) -> None:
        self._first_step = 0
        self._profile: torch.profiler.profile | None = None
        self._recording = False

    def on_start(self, run: Run) -> None:
        self._first_step = min(run.step + WARM_UP_STEPS, run.cadence.last_step - 1)

    def before_step(self, run: Run) -> None:
        if run.step == self._first_step:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
            self._recording = True
        elif run.step == self._first_step + PROFILED_STEPS:
            self._stop()

    def on_end(self, run: Run) -> None:
        with run.world.monitor.extend_timeout():
            for rank, trace in enumerate(run.world.gather(self._trace())):
                if trace:
                    run.records.file(f"profile/rank-{rank}.json", trace)

    def _stop(self) -> None:
        if self._profile and self._recording:
            self._profile.stop()
            self._recording = False

    def _trace(self) -> bytes:
        self._stop()
        if self._profile is None:
            return b""
        with tempfile.TemporaryDirectory() as folder:
            self._profile.export_chrome_trace(f"{folder}/trace.json")
            return Path(folder, "trace.json").read_bytes()
