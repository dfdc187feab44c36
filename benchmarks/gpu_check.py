"""Runs the GPU tests and a short benchmark within ten minutes, and writes a report.

It needs torch 2.11 or later and one GPU, but neither Ray nor any data.
"""

import argparse
import collections
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import signal
import site
import subprocess
import sys
import time
import uuid
from pathlib import Path

from benchmarks import harness
from benchmarks.gpu_report import (
    EXIT_CODES,
    NO_TIME,
    NOT_CHOSEN,
    OURS,
    PLAIN,
    TUNED,
    Findings,
    report,
)

ROOT = harness.HERE.parent
REPORT = ROOT / "gpu-report.md"
# Each part's files in tests/gpu, and which of their tests it takes.
TESTS = {
    "nccl": (["nccl", "training", "waits"], "nccl"),
    "sharding": (["sharding"], ""),
    "training": (["training", "waits", "language"], "not nccl"),
    "ray": (["ray"], ""),
}
PARTS = [*TESTS, "benchmark"]
ALL_SECONDS, GRACE_SECONDS = 560, 10
LEAST_SECONDS = 120  # with less left, no further part begins
ROUNDS, MOST_GPUS, ACCURACY_MARGIN = 3, 4, 0.1
# Samples a step on each GPU, as in plain_ddp.py, and steps.
WORKLOADS = {"mnist-mlp": (8, 1000), "mnist-cnn": (32, 600), "cifar10-vgg11": (64, 200)}
PACKAGES = {"PIL": "pillow", "sklearn": "scikit-learn", "yaml": "pyyaml"} | {
    name: name
    for name in (
        "torchvision", "cloudpickle", "filelock", "matplotlib", "psutil", "rich", "tensorboard",
        "threadpoolctl", "pytest", "hypothesis",
    )
}  # fmt: skip


def obstacle():
    """Returns why the check cannot run here, or None."""
    if not importlib.util.find_spec("torch"):
        return f"{sys.executable} has no torch. Name one that has: make gpu-check GPU_PYTHON=..."
    import torch

    if torch.__version__ < "2.11.dev0":
        return f"it needs torch 2.11 or later, and this is {torch.__version__}."
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no GPU that it can use. Check nvidia-smi."
    if not torch.distributed.is_nccl_available():
        return f"torch {torch.__version__} is built without NCCL."
    if (numpy := importlib.metadata.version("numpy")).startswith("1."):
        return f"it needs numpy 2, and this is {numpy}."
    if missing := [
        name for module, name in PACKAGES.items() if not importlib.util.find_spec(module)
    ]:
        return f"it needs more packages: {sys.executable} -m pip install {' '.join(missing)}"
    return None


def run(command, deadline, **variables):
    """Returns the exit code, or None if the time ran out, and the output."""
    if time.monotonic() >= deadline:
        return None, "The time ran out."
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    words, environment = [str(word) for word in command], os.environ | variables
    with subprocess.Popen(words, env=environment, start_new_session=True, **options) as process:
        try:
            output = process.communicate(timeout=deadline - time.monotonic())[0]
            return process.returncode, output
        except BaseException as error:
            output = ""
            process.send_signal(signal.SIGINT)  # so that it ends its own children, and reports
            with contextlib.suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=GRACE_SECONDS)[0]
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            return None, f"{output}\nThe time ran out."


def run_tests(part, deadline, findings):
    """Goes by NCCL's own log for whether it was called."""
    (names, chosen), folder = TESTS[part], Path(part).absolute()
    folder.mkdir()
    files = [ROOT / f"tests/gpu/test_{name}.py" for name in names]
    command = [sys.executable, "-m", "pytest", *files, "-k", chosen, "-o", "addopts=", "-v"]
    command += ["-p", "no:cacheprovider", "--tb=short", f"--junitxml={folder}/tests.xml"]
    log = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "COLL", "NCCL_DEBUG_FILE": f"{folder}/%p.log"}
    code, output = run(command, deadline, TEST_GPU="cuda", **log)
    findings.add_tests(part, folder / "tests.xml", code, output)
    for file in folder.glob("*.log"):
        findings.add_nccl_log(file.read_text(errors="replace"))


def contenders(workload, data, ranks, flags):
    """Returns each one's command, and what reads its result from the output."""
    batch, steps = WORKLOADS[workload]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *harness.TORCHRUN[1:-1]]
    torchrun.append(f"--nproc-per-node={ranks}")
    theirs, name = [workload, data, "--steps", steps, *flags], uuid.uuid4().hex
    ours = ["--recipe", workload, "--data", data / "cifar10-jpeg" if "cifar" in workload else data]
    ours += ["--batch-size", batch * ranks, "--steps", steps, "--eval-every", steps, *flags]
    plain = [harness.HERE / "plain_ddp.py", *theirs, "--epochs", steps, "--evaluate"]
    return {
        OURS: (
            [*torchrun, *harness.TRAIN, *ours, "--name", name],
            lambda _: json.loads(Path("runs", name, "summary.json").read_text()),
        ),
        PLAIN: ([*torchrun, *plain], harness.last_json),
        TUNED: ([*torchrun, harness.HERE / "plain_gpu.py", *theirs], harness.last_json),
    }


def run_benchmark(ranks, flags, deadline, findings):
    """Takes a further round only if there is time for all of it."""
    from tests import synthetic

    data, round_seconds = Path("data").absolute(), 0.0
    synthetic.write_mnist(data, 8192, 500)
    synthetic.write_cifar10(data, 4096, 200)
    findings.results = {workload: {} for workload in WORKLOADS}
    for number in range(ROUNDS):
        began = time.monotonic()
        if number and began + round_seconds > deadline - GRACE_SECONDS:
            break
        for workload in WORKLOADS:
            for who, (command, read) in contenders(workload, data, ranks, flags).items():
                print(f"Timing {workload}, {who}", file=sys.stderr, flush=True)
                code, output = run(command, deadline, RAY_DDP_CACHE=str(data / "cache"))
                if code == 0:
                    findings.results[workload].setdefault(who, []).append(read(output))
                elif code is not None or not number:
                    findings.failures[f"{workload}, {who}"] = output
        round_seconds = time.monotonic() - began
    for workload in WORKLOADS:
        ours, plain = map(findings.results[workload].get, (OURS, PLAIN))
        if ours and plain and ours[0]["val_accuracy"] < plain[0]["accuracy"] - ACCURACY_MARGIN:
            findings.failures[f"{workload}, accuracy"] = (
                f"{ours[0]['val_accuracy']:.1%}, where plain DDP has {plain[0]['accuracy']:.1%}"
            )


def describe_machine():
    import torch

    names = collections.Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    lines = [", ".join(f"{count} x {name}" for name, count in names.items())]
    for title, command in [
        ("driver", query),
        ("commit", ["git", "-C", ROOT, "describe", "--always", "--dirty"]),
    ]:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            lines.append(
                f"{title} {subprocess.check_output(command, text=True, timeout=10).strip()}"
            )
    ray = importlib.util.find_spec("ray") and f"Ray {importlib.metadata.version('ray')}"
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    lines += [f"torch {torch.__version__}", f"NCCL {nccl}", ray or "no Ray"]
    return "; ".join([*lines, f"{os.cpu_count()} CPUs"])


def run_parts(chosen, gpus, deadline):
    findings = Findings(gpus)
    for part in PARTS:
        if part not in chosen:
            findings.left_out[part] = NOT_CHOSEN
        elif part == "ray" and not importlib.util.find_spec("ray"):
            findings.left_out[part] = "Ray is not installed"
        elif findings.passed and deadline - time.monotonic() < LEAST_SECONDS:
            findings.left_out[part] = NO_TIME
        elif part in TESTS:
            print(f"Testing {part}", file=sys.stderr, flush=True)
            run_tests(part, deadline, findings)
        else:
            ranks = 1 << min(gpus, MOST_GPUS).bit_length() - 1  # so that no batch is short
            run_benchmark(ranks, ["--use-gpu"], deadline, findings)
    return findings


def part_names(text):
    if not set(names := text.split(",")) <= set(PARTS):
        raise argparse.ArgumentTypeError(f"choose among {','.join(PARTS)}, not {text!r}")
    return names


def main(arguments=None):
    began, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", type=part_names, default=PARTS, metavar="PARTS", help=f"of {','.join(PARTS)}"
    )
    parser.add_argument("--seconds", type=int, default=ALL_SECONDS, help="default: %(default)s")
    args = parser.parse_args(arguments)
    if why := obstacle():
        sys.exit(f"gpu-check cannot run: {why}")
    import torch

    machine = describe_machine()
    os.environ["PYTHONUSERBASE"] = site.getuserbase()  # since HOME is about to change
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, sys.path[1:])])
    with harness.scratch():
        print(machine, file=sys.stderr, flush=True)
        findings = run_parts(args.only, torch.cuda.device_count(), began + args.seconds)
    text = report(machine, findings, time.monotonic() - began)
    print(text)
    REPORT.write_text(text)
    print(f"This report is in {REPORT}.", file=sys.stderr)
    sys.exit(EXIT_CODES[findings.verdict])


if __name__ == "__main__":
    main()
