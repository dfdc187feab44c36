"""Measures the figures of docs/reference/benchmarks.md, some only on request."""

import argparse
import functools
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import harness, speed
from benchmarks.studies import (
    banking77,
    chaos,
    control_plane,
    goodput,
    image_loading,
    inference,
    sharding,
    shards,
    slow_link,
    start_up,
)
from benchmarks.workloads import chat, text

OF_THE_PAGE = {name: functools.partial(speed.measure, name) for name in speed.RACES} | {
    "start-up": start_up.measure,
    "slow-link": slow_link.measure,
    "sharding": sharding.measure,
    "shards": shards.measure,
    "image-loading": image_loading.measure,
    "inference": inference.measure,
}
PARTS = OF_THE_PAGE | {
    "chaos": chaos.measure,
    "goodput": goodput.measure,
    "control-plane": control_plane.measure,
    "banking77": banking77.measure,
}
WITHOUT_DATA = {"sharding", "inference", "chaos", "goodput", "control-plane"}
MODELS = {"text": text.ENCODER, "chat": chat.MODEL, "banking77": chat.MODEL}
DATA_SETS = "MNIST/raw", "cifar10-jpeg/train", "tinyshakespeare/input.txt", "banking77/train.csv"


def parse_args():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--data", default="", help=f"the folder with {', '.join(DATA_SETS)}")
    parser.add_argument("--launches", type=int, default=3, help="of each contender; default: 3")
    parser.add_argument("--only", default="", help="keeps the contenders with this in their name")
    parser.add_argument("--kills", type=int, help="in chaos (200) and goodput (4)")
    parser.add_argument("--seed", type=int, default=0, help="of chaos")
    args = parser.parse_args()
    args.parts, args.data = args.parts or list(OF_THE_PAGE), Path(args.data).expanduser().absolute()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}. Choose among {', '.join(PARTS)}")
    missing = [each for each in DATA_SETS if not (args.data / each).exists()]
    if missing and set(args.parts) - WITHOUT_DATA:
        parser.error(f"{args.data} lacks {', '.join(missing)}. Name the data's folder with --data")
    return args


def describe_machine():
    describe = ["git", "-C", harness.HERE, "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, capture_output=True, text=True).stdout.strip()
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    vectors = "with" if "avx512f" in facts.get("flags", "") else "without"
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("torch", "ray"))
    return f"Commit {commit}; {facts.get('model name')} {vectors} AVX-512; {', '.join(versions)}."


def main():
    args, failed = parse_args(), []
    print(describe_machine(), flush=True)
    for model in {MODELS[part] for part in args.parts if part in MODELS}:
        harness.fetch(model)
    for part in args.parts:
        with harness.scratch():
            try:
                PARTS[part](args)
            except SystemExit as error:  # the other parts still have figures to give
                failed.append(part)
                print(error, file=sys.stderr, flush=True)
    if failed:
        sys.exit(f"These parts have failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
