"""Whole sweeps on Ray Tune, and `fit` in a Tuner of the user's."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

import ray_ddp
from tests import runs
from tests.processes import Process, train
from tests.sweeps import small

pytestmark = pytest.mark.ray


def trials(name):
    return json.loads(Path("runs", name, "sweep.json").read_text())["trials"]


def printed_commands(output):
    found = (line.partition("python -m ray_ddp.train ")[2] for line in output.splitlines())
    return [shlex.split(line) for line in found if line]


def hparams_tab(folder):
    """Returns each row of the tab: its hyperparameters and its metrics' last values."""
    files = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(folder).Reload()
    provider = data_provider.MultiplexerDataProvider(files, folder)
    context = backend_context.Context(TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        slice_size=99, allowed_statuses=api_pb2.Status.values()
    )
    rows = list_session_groups.Handler(RequestContext(), context, "", request).run().session_groups
    return {
        row.name: (row.hparams, {each.name.tag: each.value for each in row.metric_values})
        for row in rows
    }


def test_a_sweep_with_two_workers_a_trial_outlasts_a_stop_a_kill_and_bad_trials():
    shutil.copy(small.__file__, "small.py")
    flags = "--name", "s", "--recipe", "small.py", "--num-workers", 2, "--epochs", 3
    arguments = "ray_ddp.sweep", *flags, "--search", "lr=0.001,0.03,1e9"

    def scored():
        return Path("runs/s/sweep.json").exists() and sum(len(t["scores"]) for t in trials("s"))

    sweep = Process(*arguments)
    sweep.wait_for(scored)
    sweep.signal_group(signal.SIGINT)
    assert "Resume with: python -m ray_ddp.sweep" in sweep.wait(130)
    before, sweep = scored(), Process(*arguments)
    sweep.wait_for(lambda: scored() > before)
    sweep.kill()
    output = Process(*arguments).wait()

    ended = {trial["values"]["lr"]: trial for trial in trials("s")}
    assert [ended[lr]["status"] for lr in (0.03, 0.001, 1e9)] == ["finished", "stopped", "diverged"]
    best, poor = f"s/{ended[0.03]['name']}", f"s/{ended[0.001]['name']}"
    assert (runs.summary(poor)["status"], runs.checkpoints(poor)) == ("stopped", [4])
    torch.testing.assert_close(runs.weights(best), small.plain(*[(0.03, 0.0)] * 3))
    assert ended[0.03]["scores"] == [r["val_loss"] for r in runs.metrics(best) if "val_loss" in r]
    hparams, metrics = hparams_tab("runs/s")[ended[0.03]["name"]]
    assert hparams["lr"].number_value == 0.03
    assert metrics["val/loss"] == pytest.approx(ended[0.03]["scores"][-1])
    (command,) = printed_commands(output)
    train(*command, "--name", "again").wait()
    runs.assert_same_bits("again", best)

    assert best in Process("ray_ddp.runs").wait()
    assert "Starting Ray" not in Process(*arguments).wait()
    Path("small.py").write_text(Path("small.py").read_text().replace("0.9", "0.8"))
    assert "the code has changed" in Process(*arguments).wait(2)


def test_a_fork_of_a_script_has_the_weights_of_a_plain_loop(ray_address):
    flags = "--name", "s", "--script", small.__file__, "--launcher", "inline", "--scheduler", "pbt"
    search = "--search", "lr=0.001,0.002", "decay=0.0,0.01", "--trials", 2, "--decide-after", 2
    Process("ray_ddp.sweep", *flags, *search, RAY_ADDRESS=ray_address).wait()
    first, second, fork = trials("s")
    parent = first if fork["ancestors"] == [first["name"]] else second
    settings = [tuple(each["values"].values()) for each in (parent, parent, fork, fork)]
    torch.testing.assert_close(runs.weights("s/trial-003"), small.plain(*settings))
    torch.testing.assert_close(torch.load("last.s-trial-003.pt"), runs.weights("s/trial-003"))
    assert hparams_tab("runs/s")["trial-003"][0]["decay"].number_value == settings[-1][1]


def sweep_objects():
    search = {"width": [8, 13], "lr": "0.01:0.02"}
    result = ray_ddp.run_sweep(small.recipe, search=search, trials=4, launcher="inline")
    failed = [trial for trial in result.trials if trial.values["width"] == 13]
    assert failed and all("an unlucky width" in trial.error for trial in failed)
    again = eval(result.command, {"ray_ddp": ray_ddp, "recipe": small.recipe})
    runs.assert_same_bits(again.path, result.best.path)
    assert ray_ddp.load_model(result.best)


def test_a_sweep_from_python_goes_on_after_trials_that_fail(ray_address):
    Process(sweep_objects, RAY_ADDRESS=ray_address).wait()


def asha_and_grid():
    given = {"search": {"lr": [1e-4, 1e-3, 1e-2, 1e-1], "batch_size": [32, 128]}, "name": "s"}
    asha = ray_ddp.run_sweep("digits", launcher="inline", **given)
    steps = sum(runs.checkpoints(trial.path)[-1] for trial in asha.trials)
    grid = ray_ddp.run_sweep("digits", launcher="inline", scheduler="none", **given)
    assert {trial.status for trial in grid.trials} == {"finished"}
    assert asha.best.score >= grid.best.score - 0.005
    assert steps < sum(runs.summary(trial.path)["steps"] for trial in grid.trials) / 2


def test_asha_finds_the_grids_best_accuracy_in_under_half_its_steps(ray_address):
    Process(asha_and_grid, RAY_ADDRESS=ray_address).wait()


def own_tuner(address):
    import ray
    from ray import tune
    from ray.tune.schedulers import PopulationBasedTraining

    ray.init(address)
    storage, file = os.path.abspath("runs"), small.__file__

    def trial(config):
        workers = 2 if config["lr"] == 0.001 else 1  # while the trials hold all of Ray's CPUs
        ray_ddp.fit(file, lr=config["lr"], num_workers=workers, storage_path=storage)

    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        quantile_fraction=0.5,
        custom_explore_fn=lambda config: {"lr": 0.04},
        synch=True,
    )
    poor, good = tune.Tuner(
        trial,
        param_space={"lr": tune.grid_search([0.001, 0.03])},
        tune_config=tune.TuneConfig(metric="val_loss", mode="min", scheduler=scheduler),
        run_config=tune.RunConfig(storage_path=os.path.abspath("tune"), stop={"step": 16}),
    ).fit()
    assert list(good.metrics_dataframe["step"]) == [4, 8, 12, 16]
    torch.testing.assert_close(runs.weights(good.metrics["run"]), small.plain(*[(0.03, 0)] * 4))
    forked = small.plain(*[(0.03, 0)] * 2, *[(0.04, 0)] * 2)
    torch.testing.assert_close(runs.weights(poor.metrics["run"]), forked)
    assert sorted(runs.summary(run.absolute())["status"] for run in Path("runs").iterdir()) == [
        "finished", "finished", "stopped",
    ]  # fmt: skip

    def begun_from(weights):
        return ray_ddp.fit(file, init_from=weights, launcher="inline", max_steps=1)

    expected = begun_from(Path(good.metrics["run"], "model.pt"))
    runs.assert_same_bits(begun_from(good.checkpoint).path, expected.path)
    Path("theirs").mkdir()
    torch.save({"model": runs.weights(good.metrics["run"])}, "theirs/state.pt")
    theirs = ray.train.Checkpoint.from_directory("theirs")
    runs.assert_same_bits(begun_from(theirs).path, expected.path)
    with expected.checkpoint.as_directory() as folder:
        runs.assert_same_bits(folder, expected.path)


def test_fit_reports_pauses_and_forks_in_a_tuner_of_the_users(ray_address):
    Process(own_tuner, ray_address).wait()


def checkpoint_on_s3(storage):
    first = ray_ddp.fit(small.recipe, launcher="inline", storage_path=storage)
    assert Path(first.checkpoint.to_directory("copy"), "model.pt").exists()
    for name, weights in {"a": first.checkpoint, "b": "copy"}.items():
        ray_ddp.fit(small.recipe, launcher="inline", init_from=weights, max_steps=1, name=name)
    runs.assert_same_bits("a", "b")


def test_a_result_on_s3_is_a_checkpoint_too(s3):
    Process(checkpoint_on_s3, s3[2], AWS_DEFAULT_REGION="us-east-1").wait()
