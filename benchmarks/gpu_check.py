"""Runs the GPU tests and a short benchmark within ten minutes, and writes a report.

It needs torch 2.11 or later and a GPU, but neither Ray nor any data.
"""

import collections
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import signal
import site
import statistics
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import harness

ROOT = harness.HERE.parent
REPORT = ROOT / "gpu-report.md"
TESTS = [ROOT / f"tests/gpu/test_{name}.py" for name in ("training", "waits", "ray")]
TEST_SECONDS, ALL_SECONDS, GRACE_SECONDS = 400, 560, 10
ROUNDS, MOST_GPUS, SHOWN_LINES, ACCURACY_MARGIN = 3, 4, 12, 0.1
# Samples a step on each GPU, as in plain_ddp.py, and steps.
WORKLOADS = {"mnist-mlp": (8, 1000), "mnist-cnn": (32, 600), "cifar10-vgg11": (64, 200)}
OURS, PLAIN, TUNED = "ray_ddp", "plain DDP", "tuned script"
PACKAGES = {"PIL": "pillow", "sklearn": "scikit-learn", "yaml": "pyyaml"} | {
    name: name
    for name in (
        "torchvision", "cloudpickle", "filelock", "matplotlib", "psutil", "rich", "tensorboard",
        "threadpoolctl", "pytest", "hypothesis",
    )
}  # fmt: skip


@dataclass
class Findings:
    passed: int = 0
    skipped: collections.Counter = field(default_factory=collections.Counter)  # by the reason
    failures: dict = field(default_factory=dict)  # what failed -> the end of what it said
    results: dict = field(default_factory=dict)  # (workload, contender) -> each round's


def obstacle():
    """Returns why the check cannot run here, or None."""
    if not importlib.util.find_spec("torch"):
        return f"{sys.executable} has no torch. Name one that has: make gpu-check GPU_PYTHON=..."
    import torch

    if torch.__version__ < "2.11.dev0":
        return f"it needs torch 2.11 or later, and this is {torch.__version__}."
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no GPU that it can use. Check nvidia-smi."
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


def run_tests(paths, deadline, findings):
    record = Path("tests.xml").absolute()
    command = [sys.executable, "-m", "pytest", *paths, "-p", "no:cacheprovider", "--tb=short", "-v"]
    code, output = run([*command, f"--junitxml={record}"], deadline, TEST_GPU="cuda")
    for case in ElementTree.parse(record).iter("testcase") if record.exists() else ():
        if problems := [*case.iter("failure"), *case.iter("error")]:
            findings.failures[case.get("name")] = problems[0].text or problems[0].get("message")
        elif (skipped := case.find("skipped")) is not None:
            findings.skipped[skipped.get("message")] += 1
        elif case.get("name"):  # the one that was interrupted has none
            findings.passed += 1
    if code is None or not (findings.failures or (code == 0 and findings.passed)):
        findings.failures["the tests as a whole"] = output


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
    for number in range(ROUNDS):
        began = time.monotonic()
        if number and began + round_seconds > deadline - GRACE_SECONDS:
            break
        for workload in WORKLOADS:
            for who, (command, read) in contenders(workload, data, ranks, flags).items():
                print(f"Timing {workload}, {who}", file=sys.stderr, flush=True)
                code, output = run(command, deadline, RAY_DDP_CACHE=str(data / "cache"))
                if code == 0:
                    findings.results.setdefault((workload, who), []).append(read(output))
                elif code is not None or not number:
                    findings.failures[f"{workload}, {who}"] = output
        round_seconds = time.monotonic() - began
    for workload in WORKLOADS:
        ours, plain = (findings.results.get((workload, who)) for who in (OURS, PLAIN))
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
    return "; ".join(
        [*lines, f"torch {torch.__version__}", ray or "no Ray", f"{os.cpu_count()} CPUs"]
    )


def report(machine, ranks, findings, seconds):
    skipped = "".join(f"; {n} skipped ({reason})" for reason, n in findings.skipped.items())
    lines = [
        f"### make gpu-check: {'FAILED' if findings.failures else 'passed'}",
        "",
        f"{machine}; {seconds:.0f} s.",
        "",
        f"Tests: {findings.passed} passed{skipped}.",
        "",
        f"Samples a second under torchrun, on made-up data. Ranks: {ranks}. Median and range:",
        "",
        f"| Recipe | {PLAIN} | {TUNED} | {OURS} | over the faster | data, compute, sync ms | GB |",
        "|---|---|---|---|---|---|---|",
        *(_row(workload, findings.results) for workload in WORKLOADS),
    ]
    by_text = collections.defaultdict(list)  # tests that share a fixture fail alike
    for name, text in findings.failures.items():
        by_text["\n".join(line[:200] for line in text.splitlines()[-SHOWN_LINES:])].append(name)
    for text, (first, *others) in by_text.items():
        more = f" and {len(others)} more" if others else ""
        lines += [
            "",
            f"Failed: `{first}`{more}",
            "",
            *(f"    {line}" for line in text.splitlines()),
        ]
    return "\n".join(lines) + "\n"


def _row(workload, results):
    rates = {
        who: [each["samples_per_second"] for each in results.get((workload, who), [])]
        for who in (PLAIN, TUNED, OURS)
    }
    cells = [workload, *(harness.spread(each) if each else "not run" for each in rates.values())]
    if not all(rates.values()):
        return f"| {' | '.join(cells)} | | | |"
    *theirs, ours = map(statistics.median, rates.values())
    last = results[workload, OURS][-1]
    split = ", ".join(f"{last[f'{part}_ms']:.2f}" for part in ("data", "compute", "sync"))
    cells += [f"{ours / max(theirs):.2f}x", split, f"{last.get('peak_memory_gb', 0):.2f}"]
    return f"| {' | '.join(cells)} |"


def main():
    began, findings = time.monotonic(), Findings()
    if why := obstacle():
        sys.exit(f"gpu-check cannot run: {why}")
    import torch

    # A power of two, so that no batch is short.
    ranks = 1 << min(torch.cuda.device_count(), MOST_GPUS).bit_length() - 1
    machine = describe_machine()
    os.environ["PYTHONUSERBASE"] = site.getuserbase()  # since HOME is about to change
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, sys.path[1:])])
    with harness.scratch():
        print(f"Testing on {machine}", file=sys.stderr, flush=True)
        run_tests(TESTS, began + TEST_SECONDS, findings)
        run_benchmark(ranks, ["--use-gpu"], began + ALL_SECONDS, findings)
    text = report(machine, ranks, findings, time.monotonic() - began)
    print(text)
    REPORT.write_text(text)
    print(f"This report is in {REPORT}.", file=sys.stderr)
    sys.exit(1 if findings.failures else 0)


if __name__ == "__main__":
    main()
