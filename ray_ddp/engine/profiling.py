"""--profile: a torch profiler trace of a few warm steps."""

import tempfile
from pathlib import Path

import torch

from ray_ddp.engine.pace import WARM_UP_STEPS

PROFILED_STEPS = 10


class Profiler:
    def __init__(self, steps_to_run: int) -> None:
        self._skip = min(WARM_UP_STEPS, steps_to_run - 1)
        self._steps = 0
        self._profile: torch.profiler.profile | None = None
        self._recording = False

    def before_step(self) -> None:
        if self._steps == self._skip:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
            self._recording = True
        elif self._steps == self._skip + PROFILED_STEPS:
            self._stop()
        self._steps += 1

    def _stop(self) -> None:
        if self._profile and self._recording:
            self._profile.stop()
            self._recording = False

    def trace(self) -> bytes:
        """In Chrome's trace format; empty if no step was recorded."""
        self._stop()
        if self._profile is None:
            return b""
        with tempfile.TemporaryDirectory() as folder:
            self._profile.export_chrome_trace(f"{folder}/trace.json")
            return Path(folder, "trace.json").read_bytes()
