"""mnist-cnn on uneven, class-sorted shards from a loopback S3 server, ten times the cache."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
import uuid
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import ray_ddp
from benchmarks import harness
from ray_ddp.data.sampler import Batching, StepSampler
from ray_ddp.data.shards.layout import Layout, block_bytes
from ray_ddp.data.shards.order import BlockOrder
from tests.data.shard_files import write_tar
from tests.object_server import serving

SHARDS, ROW_GROUP, BILLION = 40, 200, 10**9
RECIPES = harness.HERE / "shard_recipes.py"
CASES = {  # the bucket and the recipe
    "Parquet": ("groups", "by_batch"),
    "Parquet, a row group a file": ("files", "by_batch"),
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
            for bucket, size in (("groups", ROW_GROUP), ("files", None)):
                Path("s3", bucket, part).mkdir(parents=True, exist_ok=True)
                pq.write_table(table, f"s3/{bucket}/{part}/{part}-{number:03}.parquet", size)
            files = [
                (f"{row:05}.{extension}", content)
                for row, image, label in zip(rows, images, labels, strict=True)
                for extension, content in (("image", image), ("label", b"%d" % label))
            ]
            write_tar(f"s3/tar/{part}/{part}-{number:03}.tar", files)


def bytes_under(folder):
    total = 0
    for at, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.stat(f"{at}/{name}").st_size
    return total


def watched(workers, cache, *flags):
    """Returns the summary, with the largest rank's memory and the cache's size during training."""
    name = uuid.uuid4().hex
    run = Path("runs", name)
    command = [*harness.TORCHRUN[:-1], f"--nproc-per-node={workers}", *harness.TRAIN, *flags]
    command, memory, disk = [*map(str, command), "--name", name], [], []
    environment, log = os.environ | {"RAY_DDP_CACHE": str(cache)}, Path(f"{name}.log")
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=environment) as launcher,
    ):
        while launcher.poll() is None:
            time.sleep(0.25)
            with contextlib.suppress(psutil.Error, ValueError):
                ranks = psutil.Process(launcher.pid).children()
                largest = max(rank.memory_info().rss for rank in ranks)
                if (run / "metrics.jsonl").exists() and not (run / "model.pt").exists():
                    memory.append(largest)
                    disk.append(bytes_under(cache))
    if launcher.returncode:
        sys.exit(f"{command} failed:\n{log.read_text()}")
    summary = json.loads((run / "summary.json").read_text())
    return summary | {"memory": memory, "disk": disk}


def from_s3(server, bucket, recipe, workers, flags):
    """The cache has no block at the start. It keeps the indexes from the reading before."""
    size, cache = bytes_under(f"s3/{bucket}/train"), tempfile.mkdtemp(dir=Path.cwd())
    os.environ["RAY_DDP_CACHE"] = cache

    def fetched():
        sent, server.sent = server.sent, []
        return sum(length for name, _, length in sent if name.startswith("train")) / size

    fetched()
    ray_ddp.read_shards(server.address(f"{bucket}/train"))
    indexed = fetched()
    own = "--recipe", f"{RECIPES}:{recipe}", "--data", server.address(bucket)
    result = watched(workers, cache, *own, "--cache-limit", size / 10 / 1e9, *flags)
    return result | {"size": size, "indexed": indexed, "fetched": fetched()}


def by_thirds(results, key, form):
    thirds = zip(*(np.array_split(result[key], 3) for result in results), strict=True)
    return ", ".join(f"{np.concat(third).max() / 1e6:{form}}" for third in thirds)


def training(given):
    write_shards(given.data)
    results = {name: [] for name in ("in memory", *CASES)}
    with serving("s3") as server:
        for seed in range(given.rounds):
            flags = "--epochs", given.epochs, "--seed", seed
            for name in reversed(results) if seed % 2 else results:
                if name in CASES:
                    result = from_s3(server, *CASES[name], given.workers, flags)
                else:
                    own = "--recipe", "mnist-cnn", "--data", given.data
                    result = watched(given.workers, Path("unused").absolute(), *own, *flags)
                results[name].append(result)
                print(f"{name}: {result['samples_per_second']:,.0f}", file=sys.stderr, flush=True)
    speeds = {name: [r["samples_per_second"] for r in each] for name, each in results.items()}
    rows = []
    for name, each in results.items():
        share = statistics.median(speeds[name]) / statistics.median(speeds["in memory"])
        row = [name, harness.spread(speeds[name]), f"{share:.0%}"]
        row.append(harness.spread([100 * r["val_accuracy"] for r in each], ".2f"))
        row.append(by_thirds(each, "memory", ".0f"))
        if name in CASES:
            row += [f"{each[0]['size'] / 1e6:.1f}", by_thirds(each, "disk", ".2f")]
            row.append(f"{max(r['fetched'] for r in each) / given.epochs:.2f}")
            row.append(f"{each[0]['indexed']:.2f}")
        rows.append(row + [""] * (9 - len(row)))
    header = ["data", "samples/s", "of in memory", "accuracy, %", "a rank's peak MB, by thirds"]
    header += ["set, MB", "cache's peak MB, by thirds", "sets fetched an epoch", "and to index"]
    harness.print_table(header, rows)


def over_blocks(rows):
    def plan():
        layout = Layout(np.full(BILLION // rows, rows), np.full(BILLION // rows, 1000 * rows))
        order, start = BlockOrder(layout, 0), BILLION // 10 * 9
        return order[start : start + 1024], order.blocks(start, start + 1024, layout.window)

    return plan


def of_a_dataset():
    sampler = StepSampler(Batching(BILLION, 1024, 1024), 0, 1, seed=0, lazy=True)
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


def main():
    parser = harness.parser_for(__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=1, help="each with another seed")
    given = parser.parse_args()
    with harness.scratch():
        planning()
        training(given)


if __name__ == "__main__":
    main()
