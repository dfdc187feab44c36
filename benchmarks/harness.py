"""What the benchmarks share: a scratch folder with no way out to the network, and commands."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.offline import go_offline

HERE = Path(__file__).parent
TRAIN = ["-m", "ray_ddp.train"]


def torchrun(ranks=2):
    flags = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    return [sys.executable, "-m", "torch.distributed.run", *flags]


def script(name, *words, ranks=2):
    """Returns the command for a contender that brings its own loop."""
    return [*torchrun(ranks), "-m", f"benchmarks.contenders.{name}", *words]


def recipe(name, job):
    """Returns the arguments with which Python trains one of contenders/recipes.py."""
    flags = ["--recipe", f"benchmarks.contenders.recipes:{name}", "--batch-size", job.batch_size]
    flags += ["--use-gpu"] * (job.device == "cuda") + ["--precision", "bf16"] * job.bf16
    data = Path(job.data, "cifar10-jpeg" if "cifar" in job.workload else "")
    return [*TRAIN, *flags, "--max-steps", job.steps, "--data", data]


@contextlib.contextmanager
def scratch():
    os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE.parent), *filter(None, sys.path[1:])])
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, contextlib.chdir(folder):
        go_offline(folder)
        yield Path(folder)


def fetch(model):
    """Downloads a model, which must happen before `scratch` closes the network."""
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    code = "import huggingface_hub as hub, sys; hub.snapshot_download(sys.argv[1], "
    code += "allow_patterns=['*.json', '*.txt', 'model.safetensors'])"
    run(sys.executable, "-c", code, model)


def run(*command, **variables):
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def result_of(output, folder=Path()):
    """Returns the line of JSON that a script has printed, or else the newest run's summary."""
    if lines := [line for line in output.splitlines() if line.startswith('{"')]:
        return json.loads(lines[-1])
    return json.loads(max(folder.glob("runs/*/summary.json"), key=os.path.getmtime).read_text())


def spread(values, form=",.0f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
