"""Two test hosts across a rate-limited link: speed of VGG11, accuracy of mnist-cnn. Needs root."""

import json
import os
import shlex
import shutil
import uuid

from benchmarks import harness
from tests.hosts import Lab


def on_both(hosts, *words):
    meeting = {"WORLD_SIZE": 2, "MASTER_ADDR": hosts[0].address, "MASTER_PORT": 29500}
    meeting |= {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": 1}
    command = shlex.join(["python", *map(str, words)])
    ranks = [host.start(command, RANK=rank, **meeting) for rank, host in enumerate(hosts)]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert not any(rank.returncode for rank in ranks), outputs
    return outputs[0]


def train(hosts, *flags, program=harness.TRAIN):
    name = uuid.uuid4().hex
    on_both(hosts, *program, *flags, "--name", name)
    return json.loads((hosts[0].home / "runs" / name / "summary.json").read_text())


def print_speeds(title, results):
    rows = [
        (
            name,
            harness.spread([r["samples_per_second"] for r in each], ".1f"),
            harness.spread([r["sync_ms"] for r in each]) if "sync_ms" in each[0] else "",
            f"{each[0]['bytes_per_step'] / 1e6:.2f}" if "bytes_per_step" in each[0] else "",
        )
        for name, each in results.items()
    ]
    harness.print_table((title, "samples/s", "sync ms a step", "MB sent a step"), rows)


def bucket_sizes(hosts, vgg, steps, rounds):
    results = {sizes: [] for sizes in ((1, 1), (1, 5), (5, 5), (1, 25))}
    for sizes in [*results] * rounds:
        script = (
            "from ray_ddp.parallel.reducers import ddp;"
            f"ddp.FIRST_BUCKET_MB, ddp.CPU_BUCKET_MB = {sizes};"
            "import runpy; runpy.run_module('ray_ddp.train', run_name='__main__')"
        )
        flags = [*vgg, "--max-steps", steps, "--sync", "ddp"]
        results[sizes].append(train(hosts, *flags, program=["-c", script]))
    print_speeds("MB of the first bucket, and of the others", results)


def main():
    parser = harness.parser_for(__doc__)
    parser.add_argument("--rate", default="50mbit")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--buckets", action="store_true", help="compare DDP's bucket sizes instead")
    args = parser.parse_args()
    cores, strategies = sorted(os.sched_getaffinity(0)), ("auto", "fp16", "powersgd")
    with Lab() as lab:
        hosts = [lab.add("one", core=cores[0]), lab.add("two", core=cores[-1])]
        for host in hosts:
            host.limit_rate(args.rate)
        cifar = harness.cifar_slice(args.data, lab.folder / "slice", 140 * args.steps, 100)
        plain = [
            harness.HERE / "plain_ddp.py",
            "cifar10-vgg11",
            cifar.parent,
            "--steps",
            args.steps,
        ]
        vgg = ["--recipe", "cifar10-vgg11", "--data", cifar, "--batch-size", 128]
        if args.buckets:
            return bucket_sizes(hosts, vgg, args.steps, args.rounds)
        speeds = {name: [] for name in ("plain DDP", *strategies)}
        for _ in range(args.rounds):
            speeds["plain DDP"].append(harness.last_json(on_both(hosts, *plain)))
            for sync in strategies:
                speeds[sync].append(train(hosts, *vgg, "--max-steps", args.steps, "--sync", sync))
        print_speeds("cifar10-vgg11", speeds)
        shutil.copytree(args.data / "MNIST", lab.folder / "MNIST")  # hosts have their own /tmp
        cnn = ["--recipe", "mnist-cnn", "--data", lab.folder, "--epochs", 1]
        results = {sync: train(hosts, *cnn, "--sync", sync) for sync in strategies}
        rows = [
            (n, f"{r['samples_per_second']:,.0f}", f"{r['val_accuracy']:.2%}")
            for n, r in results.items()
        ]
        harness.print_table(("mnist-cnn, 1 epoch", "samples/s", "accuracy"), rows)


if __name__ == "__main__":
    main()
