"""What the benchmarks share: a scratch folder with no way out to the network, and commands."""

import argparse
import collections
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from tests.offline import go_offline

HERE = Path(__file__).parent
TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
TRAIN = ["-m", "ray_ddp.train"]


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data", type=data_folder, help="holds MNIST/raw and cifar10-jpeg/{train,test}/<class>"
    )
    return parser


def data_folder(text):
    folder = Path(text).expanduser().absolute()
    if not text or not (folder / "MNIST/raw").is_dir():
        raise argparse.ArgumentTypeError(f"no MNIST/raw in {folder}; benchmarks download nothing")
    return folder


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="ray_ddp-bench-") as folder, contextlib.chdir(folder):
        go_offline(folder)
        yield Path(folder)


def cifar_slice(data, target, train, test):
    """Copies of the first images of each class, as `target/cifar10-jpeg`."""
    for split, count in (("train", train), ("test", test)):
        for source in (data / "cifar10-jpeg" / split).iterdir():
            folder = target / "cifar10-jpeg" / split / source.name
            folder.mkdir(parents=True)
            for image in sorted(source.iterdir())[: count // 10]:
                shutil.copy(image, folder)
    return target / "cifar10-jpeg"


def run(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def last_json(output):
    return json.loads([line for line in output.splitlines() if line.startswith("{")][-1])


def train(*flags, program=(sys.executable,)):
    name = uuid.uuid4().hex
    run(*program, *TRAIN, *flags, "--name", name)
    return json.loads(Path("runs", name, "summary.json").read_text())


def with_peak(runner):
    """Adds `peak_gb` to the result: the most memory that the runner's processes held at once."""
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(runner)
        while not wait([running], 0.25).done:
            with contextlib.suppress(psutil.Error):
                held = (each.memory_info() for each in psutil.Process().children(recursive=True))
                peak = max(peak, sum(each.rss - each.shared for each in held))
    return running.result() | {"peak_gb": peak / 1e9}


def alternate(title, runners, rounds):
    """Returns each runner's results. Every other round goes backwards."""
    results = collections.defaultdict(list)
    for number in range(rounds):
        for name in reversed(runners) if number % 2 else runners:
            results[name].append(runners[name]())
            rate = results[name][-1]["samples_per_second"]
            print(f"{title}, {name}: {rate:,.2f}", file=sys.stderr, flush=True)
    return results


def spread(values, form=",.0f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
