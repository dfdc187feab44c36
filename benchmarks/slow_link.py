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


def bucket_sizes(hosts, vgg, steps, rounds):
    speeds = {size: [] for size in (1, 5, 25)}
    for size in [*speeds] * rounds:
        script = (
            f"from ray_ddp.engine.sync import ddp; ddp.BUCKET_MB['cpu'] = {size};"
            "import runpy; runpy.run_module('ray_ddp.train', run_name='__main__')"
        )
        flags = [*vgg, "--max-steps", steps, "--sync", "ddp"]
        speeds[size].append(train(hosts, *flags, program=["-c", script])["sync_ms"])
    rows = [(size, harness.spread(values)) for size, values in speeds.items()]
    harness.print_table(("bucket MB", "ms of sync not hidden behind the backward pass"), rows)


def main():
    parser = harness.parser_for(__doc__)
    parser.add_argument("--rate", default="50mbit")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=1)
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
        rows = [
            (
                name,
                harness.spread([r["samples_per_second"] for r in each], ".1f"),
                each[0].get("sync_ms", "-"),
            )
            for name, each in speeds.items()
        ]
        harness.print_table(("cifar10-vgg11", "samples/s", "sync ms a step"), rows)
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
