"""VGG11 and mnist-cnn on two test hosts, across a link of 50 Mbit/s. It needs root."""

import os
import shlex
import shutil
from statistics import fmean

from benchmarks import harness, turns
from benchmarks.job import Job
from benchmarks.workloads.images import cifar_slice
from tests.hosts import Lab

RATE, STEPS, WARM_UP = "50mbit", 6, 3
SYNCS = "auto", "fp16", "powersgd"
SPEED = "samples_per_second"


def on_both(hosts, job, *words):
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": hosts[0].address, "MASTER_PORT": 29500}
    variables |= {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": 1, **job.variables()}
    variables["PYTHONPATH"] = harness.HERE.parent
    command = shlex.join(["python", *map(str, words)])
    ranks = [host.start(command, RANK=rank, **variables) for rank, host in enumerate(hosts)]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert not any(rank.returncode for rank in ranks), outputs
    return harness.result_of(outputs[0], hosts[0].home)


def synced(hosts, job, sync, *flags):
    return on_both(hosts, job, *harness.recipe("built_in", job), "--sync", sync, *flags)


def measure(args):
    cores = sorted(os.sched_getaffinity(0))
    with Lab() as lab:
        hosts = [lab.add("one", core=cores[0]), lab.add("two", core=cores[-1])]
        for host in hosts:
            host.limit_rate(RATE)
        cifar_slice(args.data, lab.folder, 140 * STEPS, 100)  # since hosts have their own /tmp
        shutil.copytree(args.data / "MNIST", lab.folder / "MNIST")
        vgg = Job("cifar10-vgg11", str(lab.folder), 128, STEPS, WARM_UP)
        cnn = Job("mnist-cnn", str(lab.folder), 64, 938, WARM_UP)
        plain, large = [], {sync: [] for sync in SYNCS}
        for _ in range(args.launches):
            plain.append(on_both(hosts, vgg, "-m", "benchmarks.contenders.ddp")[SPEED])
            for sync in SYNCS:
                large[sync].append(synced(hosts, vgg, sync, "--micro-batch-size", 64))
        rows = [("plain DDP", f"{fmean(plain):.1f}", "", "", "")]
        for sync, launches in large.items():
            rates, sent = [each[SPEED] for each in launches], launches[0]["bytes_per_step"]
            speeds = f"{fmean(rates):.1f}", turns.ratio(rates, plain), f"{sent / 1e6:.2f}"
            accuracy = synced(hosts, cnn, sync)["val_accuracy"]
            rows.append((f"`--sync {sync}`", *speeds, f"{accuracy:.2%}"))
    header = "", "Samples/s", "Over plain DDP", "MB a step", "Accuracy of `mnist-cnn`"
    harness.print_table(header, rows)
