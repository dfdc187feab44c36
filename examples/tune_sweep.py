"""A Ray Tune sweep of the learning rate. Each trial is an ordinary, resumable run.

python examples/tune_sweep.py
tensorboard --logdir runs     # the HPARAMS tab compares the trials
"""

import contextlib
import os
import tempfile

import ray
from ray import tune

import ray_ddp

STORAGE = os.environ.get("RAY_DDP_STORAGE") or os.path.abspath("runs")


def trial(config):
    # Inline, a trial trains on the CPU that Tune gave it. For several workers a trial, pass
    # num_workers instead, and leave room for them with max_concurrent_trials.
    result = ray_ddp.fit(
        "digits",
        lr=config["lr"],
        epochs=3,
        launcher="inline",
        cpus_per_worker=1,
        storage_path=STORAGE,
        name=f"sweep-lr-{config['lr']}",
    )
    tune.report({"val_accuracy": result.val_accuracy, "run": result.path})


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        if os.environ.get("RAY_ADDRESS"):
            ray.init()
        else:
            stack.enter_context(ray_ddp.local_cluster())
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        results = tune.Tuner(
            trial,
            param_space={"lr": tune.grid_search([0.00003, 0.003])},
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()
        best = results.get_best_result("val_accuracy", "max")
        print(f"Best: lr {best.config['lr']}, in {best.metrics['run']}")
