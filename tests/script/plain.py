"""Runs an own loop as the script that it was, and with ray_ddp."""

import re
import traceback
from pathlib import Path

import torch

import ray_ddp


class PlainRun:
    """What the changed lines replaced."""

    epochs = steps = range
    rank, world_size = 0, 1

    def __init__(self, **named):
        self.state = {}

    def batches(self, loader):
        return loader

    def backward(self, function, batch):
        (loss := function(batch)).backward()
        return loss.detach()

    def log(self, name, value):
        pass


def in_float64(case, start):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(3)
    try:
        return case(start)
    finally:
        torch.set_default_dtype(torch.float32)


def plainly(case):
    return in_float64(case, PlainRun)


def fit(case, name, **settings):
    """Has the last rank store what the case returns, or each one why it has failed."""

    def loop():
        runs = []
        found = in_float64(case, lambda **named: runs.append(ray_ddp.start(**named)) or runs[0])
        if runs[0].rank == runs[0].world_size - 1:
            torch.save(found, f"{name}.pt")

    try:
        return ray_ddp.fit(loop, name=name, **settings)
    except ray_ddp.RayDDPError:
        Path(f"{name}.failed").write_text(traceback.format_exc())


def result(folder, name):
    failed = Path(folder, f"{name}.failed")
    assert not failed.exists(), failed.read_text()
    return torch.load(Path(folder, f"{name}.pt"), weights_only=False)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7)


def unchanged(source):
    """Returns an example as it was, by its marks."""
    lines = [line for line in source.splitlines(True) if not line.endswith("# new\n")]
    for number, line in enumerate(lines):
        if was := re.search(r"  # was (.*)", line):
            call = r"run\.\w+\((?:[^()]|\([^()]*\))*\)"
            lines[number] = re.sub(call, was[1], line[: was.start()]) + "\n"
    text = "".join(lines).split('"""', 2)[2]
    assert "ray_ddp" not in text and "run." not in text
    return text
