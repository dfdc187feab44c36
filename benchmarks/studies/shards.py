"""mnist-cnn on uneven, class-sorted shards from a loopback S3 server, ten times the cache.

The server is the benchmark's own, since moto reads a whole object for each range.
"""

import contextlib
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ray_ddp
from benchmarks import harness, turns
from benchmarks.job import Job
from ray_ddp.data.sampler import Batching, StepSampler
from ray_ddp.data.shards.layout import Layout, block_bytes
from ray_ddp.data.shards.order import BlockOrder
from tests.data.shard_files import write_tar
from tests.object_server import serving

SHARDS, ROW_GROUP, BILLION = 40, 200, 10**9
EPOCHS, EPOCH = 2, 938  # steps
CASES = {  # the bucket and the recipe
    "Parquet": ("parquet", "by_batch"),
    "tar": ("tar", "by_batch"),
    "tar, decoded by sample": ("tar", "by_sample"),
}


def write_shards(data):
    """The largest shard has about ten times the samples of the smallest."""
    for part, dataset in zip(("train", "test"), ray_ddp.read_mnist(data), strict=True):
        shares = np.random.default_rng(0).uniform(1, 10, SHARDS if part == "train" else 4)
        edges = (np.cumsum(shares)[:-1] / shares.sum() * len(dataset)).astype(int)
        for number, rows in enumerate(np.split(np.argsort(dataset.targets, stable=True), edges)):
            images, labels = [dataset.inputs[n].tobytes() for n in rows], dataset.targets[rows]
            table = pa.table({"image": images, "label": labels})
            Path("s3/parquet", part).mkdir(parents=True, exist_ok=True)
            pq.write_table(table, f"s3/parquet/{part}/{part}-{number:03}.parquet", ROW_GROUP)
            files = [
                (f"{row:05}.{extension}", content)
                for row, image, label in zip(rows, images, labels, strict=True)
                for extension, content in (("image", image), ("label", b"%d" % label))
            ]
            write_tar(f"s3/tar/{part}/{part}-{number:03}.tar", files)


def training(args):
    """The cache has no block at the start, so the first reading also makes the tars' indexes."""
    write_shards(args.data)
    job = Job("mnist-cnn", str(args.data), 64, EPOCHS * EPOCH, EPOCH // 7)
    commands = {"in memory": [*harness.torchrun(), *harness.recipe("built_in", job)]}
    with contextlib.ExitStack() as stack:
        servers, sizes = {}, {}
        for name, (bucket, recipe) in CASES.items():
            server = servers[name] = stack.enter_context(serving("s3"))
            sizes[name] = sum(file.stat().st_size for file in Path("s3", bucket, "train").iterdir())
            flags = ["--recipe", f"benchmarks.contenders.shard_recipes:{recipe}"]
            flags += ["--data", server.address(bucket), "--cache-limit", sizes[name] / 10 / 1e9]
            commands[name] = [*harness.torchrun(), *harness.TRAIN, *flags, "--epochs", EPOCHS]
        timed = turns.race(commands, job, args.launches, len(commands))
    rows = []
    for name, launches in timed.items():
        accuracy = f"{launches[0].result['val_accuracy']:.1%}"
        row = [name, f"{turns.rate(launches, job):,.0f}", "", accuracy, "", ""]
        if name in CASES:
            sent = sum(size for file, _, size in servers[name].sent if file.startswith("train"))
            row[2] = turns.gain(launches)
            row[4:] = f"{sizes[name] / 1e6:.1f}", f"{sent / sizes[name] / len(launches):.2f}"
        rows.append(row)
    header = "Data", "Samples/s", "Of in memory", "Accuracy", "Set, MB", "Sets fetched"
    harness.print_table(header, rows)


def over_blocks(rows):
    def plan():
        layout = Layout(np.full(BILLION // rows, rows), np.full(BILLION // rows, 1000 * rows))
        order, start = BlockOrder(layout, 0), BILLION // 10 * 9
        return order[start : start + 1024], order.blocks(start, start + 1024, layout.window)

    return plan


def of_a_dataset():
    sampler = StepSampler(Batching(BILLION, 1024, 1024), 0, 1, seed=0)
    sampler.start_at(BILLION // 1024 // 10 * 9)
    return next(iter(sampler))


def planning():
    """From nothing to the samples of a step at nine tenths of an epoch."""
    plans = {
        "1 kB samples in tars": over_blocks(block_bytes(1000 * BILLION) // 1000),
        "row groups of 1,000": over_blocks(1000),
        "row groups of 1,000,000": over_blocks(10**6),
        "a map-style Dataset": of_a_dataset,
    }
    rows = []
    for name, plan in plans.items():
        began = time.perf_counter()
        plan()
        seconds = time.perf_counter() - began
        tracemalloc.start()
        plan()
        rows.append((name, f"{seconds:.2f}", f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f}"))
        tracemalloc.stop()
    harness.print_table(("planning a billion samples", "seconds", "peak MB"), rows)


def measure(args):
    planning()
    training(args)
