"""What the runner asks of a contender, and the stopwatch that each of its ranks calls."""

import dataclasses
import json
import os
import socket
import time

import torch

from benchmarks.workloads import WORKLOADS

VARIABLE = "BENCHMARK_JOB"


@dataclasses.dataclass(frozen=True)
class Job:
    workload: str
    data: str
    batch_size: int
    steps: int
    turn: int  # steps that are timed together. The first turn warms up.
    runner: str | None = None  # the socket on which it gives out the turns
    device: str = "cpu"
    bf16: bool = False

    @classmethod
    def given(cls):
        return cls(**json.loads(os.environ[VARIABLE]))

    def variables(self):
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}

    def work(self):
        return dataclasses.replace(WORKLOADS[self.workload](self.data), batch_size=self.batch_size)


class Stopwatch:
    """Under a runner, a rank waits after each turn until its next one begins."""

    def __init__(self, job):
        self.job, self.steps, self.ends, self.line = job, 0, [], None

    def tick(self):
        self.steps += 1
        if self.steps % self.job.turn:
            return
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        if self.job.runner:
            if not self.line:
                self.line = socket.socket(socket.AF_UNIX)
                self.line.connect(self.job.runner)
            self.line.sendall(b"%16d" % os.getpid())
            self.line.recv(1)

    def report(self, **more):
        figures = {"steps": self.steps, **more}
        if not self.job.runner and len(self.ends) > 1:
            samples = (len(self.ends) - 1) * self.job.turn * self.job.batch_size
            figures["samples_per_second"] = samples / (self.ends[-1] - self.ends[0])
        print("\n" + json.dumps(figures), flush=True)
