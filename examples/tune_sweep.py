"""`fit` in a Tuner of your own, for Ray Tune's search algorithms and schedulers.

python examples/tune_sweep.py
tensorboard --logdir runs     # the HPARAMS tab compares the trials

Without code: python -m ray_ddp.sweep --name rates --search lr=3e-3,3e-5
"""

import contextlib
import os
import tempfile

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

import ray_ddp

STORAGE = os.environ.get("RAY_DDP_STORAGE") or os.path.abspath("runs")


def trial(config):
    # It reports each evaluation, and saves the run if the scheduler stops the trial.
    ray_ddp.fit("digits", lr=config["lr"], epochs=4, storage_path=STORAGE)


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        if os.environ.get("RAY_ADDRESS"):
            ray.init()
        else:
            stack.enter_context(ray_ddp.local_cluster())
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        results = tune.Tuner(
            trial,
            param_space={"lr": tune.grid_search([0.003, 0.00003])},
            tune_config=tune.TuneConfig(
                metric="val_accuracy", mode="max", scheduler=ASHAScheduler()
            ),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()
        best = results.get_best_result()
        print(f"Best: lr {best.config['lr']}, in {best.metrics['run']}")
