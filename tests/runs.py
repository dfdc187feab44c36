"""Reads run folders the way outside tools do."""

import json
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def folder(run):
    return Path("runs", run)  # an absolute path stays itself


def weights(run):
    return torch.load(folder(run) / "model.pt", weights_only=True)


def summary(run):
    return json.loads((folder(run) / "summary.json").read_text())


def metrics(run):
    return [json.loads(line) for line in (folder(run) / "metrics.jsonl").read_text().splitlines()]


def events(run):
    return EventAccumulator(str(folder(run) / "tensorboard"), {"scalars": 0, "images": 0}).Reload()


def checkpoints(run):
    found = (folder(run) / "checkpoints").glob("step-*/manifest.json")
    return sorted(int(path.parent.name.removeprefix("step-")) for path in found)


def contents(run):
    files = (path for path in folder(run).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files}


def assert_same_bits(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def figures(run):
    """The logged rows, but for what depends on the clock or the machine."""
    timings = (
        "tokens_per_second",
        "samples_per_second",
        "data_ms",
        "compute_ms",
        "sync_ms",
        "peak_memory_gb",
        "mfu",
    )
    return [{k: v for k, v in row.items() if k not in timings} for row in metrics(run)]


def assert_same_run(one, other):
    assert_same_bits(one, other)
    assert figures(one) == figures(other)


def assert_one_value_a_step(run, steps):
    assert [row["step"] for row in metrics(run)] == list(steps)
    assert [event.step for event in events(run).Scalars("train/loss")] == list(steps)
