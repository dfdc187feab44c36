"""Runs the GPU tests and a short benchmark within ten minutes, and writes a report.

It needs torch 2.11 or later and one GPU, but neither Ray nor any data.
On one GPU, each rank gets its own NCCL_HOSTID, which NVIDIA does not document. NCCL then connects
them by sockets, which tests sums, streams and failures, but neither speed nor peer-to-peer.
"""

import argparse
import collections
import contextlib
import importlib.metadata
import importlib.util
import os
import shutil
import signal
import site
import subprocess
import sys
import time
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
ROUNDS, MOST_GPUS, LOSS_MARGIN = 3, 4, 0.3
# Samples a step on each GPU, and steps.
WORKLOADS = {
    "gpt-from-config": (8, 40),
    "chat-from-config": (16, 40),
    "mnist-mlp": (8, 1000),
    "mnist-cnn": (32, 600),
    "cifar10-vgg11": (64, 200),
}
WARM_UP = 4  # steps
GPT = {"symbols": 50_304, "context": 512, "width": 768, "heads": 12, "layers": 12}  # as GPT-2
CHAT = {
    "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 512,
}  # as SmolLM2-135M  # fmt: skip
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


def contenders(job, ranks):
    tuned = ("ddp", "tuned") if "config" in job.workload else ("tuned_images",)
    ours = harness.recipe("ported" if "config" in job.workload else "built_in", job)
    return {
        OURS: [*harness.torchrun(ranks), *ours, "--steps", job.steps, "--eval-every", job.steps],
        PLAIN: harness.script("ddp", ranks=ranks),
        TUNED: harness.script(*tuned, ranks=ranks),
    }


def write_jobs(ranks, device, findings):
    """Makes up the data. The language models train in bfloat16 where the GPU has it."""
    import torch

    from benchmarks.job import Job
    from benchmarks.workloads import chat, gpt
    from tests import synthetic

    data, chosen = Path("data").absolute(), dict(WORKLOADS)
    synthetic.write_mnist(data, 8192, 500)
    synthetic.write_cifar10(data, 4096, 200)
    gpt.write_config(data, (2048, 16), **GPT)
    if importlib.util.find_spec("transformers"):
        chat.write_config(data, **CHAT)
    elif chosen.pop("chat-from-config", None):
        findings.left_out["chat-from-config"] = "transformers is not installed"
    bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return [
        Job(name, str(data), size * ranks, steps, WARM_UP, None, device, bf16 and "config" in name)
        for name, (size, steps) in chosen.items()
    ]


def run_benchmark(ranks, device, deadline, findings):
    """Takes a further round only if there is time for all of it."""
    jobs, round_seconds = write_jobs(ranks, device, findings), 0.0
    findings.results = {job.workload: {} for job in jobs}
    for number in range(ROUNDS):
        began = time.monotonic()
        if number and began + round_seconds > deadline - GRACE_SECONDS:
            break
        for job in jobs:
            variables = job.variables() | {"RAY_DDP_CACHE": f"{job.data}/cache"}
            for who, command in contenders(job, ranks).items():
                print(f"Timing {job.workload}, {who}", file=sys.stderr, flush=True)
                code, output = run(command, deadline, **variables)
                if code == 0:
                    findings.results[job.workload].setdefault(who, []).append(
                        harness.result_of(output)
                    )
                elif code is None:
                    findings.left_out.update({} if number else {job.workload: NO_TIME})
                else:
                    findings.failures[f"{job.workload}, {who}"] = output
                shutil.rmtree("runs", ignore_errors=True)
        round_seconds = time.monotonic() - began
    for workload, rounds in findings.results.items():
        if OURS in rounds and PLAIN in rounds:
            ours, plain = (rounds[who][0]["val_loss"] for who in (OURS, PLAIN))
            if not ours <= plain + LOSS_MARGIN:
                findings.failures[f"{workload}, loss"] = f"{ours}, where plain DDP has {plain}"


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
            run_benchmark(ranks, "cuda", deadline, findings)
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
