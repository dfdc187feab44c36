"""Kills a random process of a real mnist-cnn run at random moments, then compares the weights."""

import collections
import contextlib
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

from benchmarks import harness


def logged_bytes():
    with contextlib.suppress(OSError):
        return Path("runs/chaos/metrics.jsonl").stat().st_size
    return 0


def role(process, driver):
    if process.pid == driver.pid:
        return "driver"
    command = " ".join(process.cmdline())
    known = (
        "RayTrainWorker",
        "TrainController",
        "SynchronizationActor",
        "IDLE",
        "raylet/raylet",
        "gcs_server",
        "agent",
    )
    return next((name for name in known if name in command), "other")


def main():
    parser = harness.parser_for(__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--epochs", default="10")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance, killed = random.Random(args.seed), collections.Counter()
    command = [sys.executable, *harness.TRAIN, "--recipe", "mnist-cnn", "--data", str(args.data)]
    command += ["--num-workers", "2", "--epochs", args.epochs]
    disturbed = [*command, "--name", "chaos", "--checkpoint-every", "100", "--max-failures", "-1"]
    with harness.scratch(), open("output.log", "w") as log:
        harness.run(*command, "--name", "calm")
        launches = 0
        while True:
            driver = subprocess.Popen(disturbed, stdout=log, stderr=log)
            launches += 1
            while driver.poll() is None and killed.total() < args.kills:
                # Most kills wait for training to be under way; the rest hit start-up or recovery.
                time.sleep(1.5)
                size, patient = logged_bytes(), chance.random() < 0.75
                while patient and driver.poll() is None and logged_bytes() <= size:
                    size = min(size, logged_bytes())
                    time.sleep(0.05)
                time.sleep(chance.uniform(0, 2 if patient else 8))
                if driver.poll() is not None:
                    break
                with contextlib.suppress(psutil.Error, IndexError):  # it is ending as we look
                    root = psutil.Process(driver.pid)
                    living = [p for p in (root, *root.children(True)) if p.status() != "zombie"]
                    victim = chance.choice(living)
                    name = role(victim, driver)
                    victim.kill()
                    killed[name] += 1
                    print(f"kill {killed.total()}: {name}", flush=True)
            if driver.wait() == 0:
                break
            if launches > 2 * args.kills + 1:
                sys.exit(f"The run does not get through:\n{Path('output.log').read_text()}")
        calm, chaos = (torch.load(f"runs/{name}/model.pt") for name in ("calm", "chaos"))
        output = Path("output.log").read_text()
    print(f"Killed {dict(killed)}; {launches} launches, {output.count('; resuming')} restarts.")
    torch.testing.assert_close(chaos, calm, rtol=0, atol=0)
    print("The weights equal the undisturbed run's, bit for bit.", *output.splitlines()[-3:-2])
    if killed.total() < args.kills:
        sys.exit("But the run ended before all kills were made. Raise --epochs.")


if __name__ == "__main__":
    main()
