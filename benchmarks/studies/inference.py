"""The peak memory of `evaluate` and `predict` on two workers, at one and ten times the data.

Memory is a process's peak resident size, of which about 0.7 GB is libraries.
"""

import contextlib
import dataclasses
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import ray_ddp
from benchmarks import harness

FEATURES, FILE_ROWS = 256, 50_000
SPLITS = ("train", "val")


def pair(row):
    return torch.frombuffer(bytearray(row["x"]), dtype=torch.float32), row["label"]


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, files):
        self.files = sorted(files)

    def __iter__(self):
        for file in self.files:
            for batch in pq.ParquetFile(file).iter_batches(1000):
                yield from map(pair, batch.to_pylist())


shards = ray_ddp.Recipe(
    lambda path: [ray_ddp.read_shards(f"{path}/{split}*", pair) for split in SPLITS],
    lambda info: nn.Sequential(nn.Linear(FEATURES, 512), nn.ReLU(), nn.Linear(512, 10)),
    epochs=1,
    batch_size=256,
)
stream = dataclasses.replace(
    shards, data=lambda path: [Rows(path.glob(f"{split}*")) for split in SPLITS]
)


def write(path, rows, seed):
    values = np.random.default_rng(seed).standard_normal((rows, FEATURES), np.float32)
    columns = {"x": [row.tobytes() for row in values], "label": values[:, :10].argmax(1)}
    Path(path).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=5000)


def peaks(*arguments):
    """Returns the largest resident size of the command and of a worker, and the seconds."""
    began, own, worker = time.perf_counter(), 0, 0
    with open("command.log", "w") as log:
        words = [sys.executable, "-m", *arguments]
        command = psutil.Popen(words, stdout=log, stderr=subprocess.STDOUT)
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):
            own = max(own, command.memory_info().rss)
            workers = [p for p in command.children(True) if "MapWorker" in "".join(p.cmdline())]
            worker = max([worker, *(each.memory_info().rss for each in workers)])
        time.sleep(0.2)
    if command.returncode:
        sys.exit(Path("command.log").read_text())
    return f"{own / 1e9:.2f}", f"{worker / 1e9:.2f}", f"{time.perf_counter() - began:.0f}"


def measure(_):
    sizes, rows = {"small": 1, "large": 10}, []
    for folder, files in (sizes | {"own": 1}).items():
        write(f"{folder}/train.parquet", 5000, 99)
        for number in range(files):
            write(f"{folder}/val-{number}.parquet", FILE_ROWS, number)
    flags = "--recipe", f"{__name__}:shards", "--data", "own", "--launcher", "inline"
    harness.run(sys.executable, *harness.TRAIN, *flags, "--name", "run")
    commands = {"evaluate": [], "predict": ["--output", "out", "--format", "parquet"]}
    for kind in ("shards", "stream"):
        for command, more in commands.items():
            flags = "runs/run", "--recipe", f"{__name__}:{kind}", "--num-workers", "2", *more
            found = [peaks(f"ray_ddp.{command}", *flags, "--data", folder) for folder in sizes]
            rows.append((f"`{command}`", kind, *map(" and ".join, zip(*found, strict=True))))
    harness.print_table(("Command", "Data", "Its own GB", "A worker's GB", "Seconds"), rows)
