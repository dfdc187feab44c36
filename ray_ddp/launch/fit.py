"""Runs a request with the launcher it calls for, and tells the user how it ended."""

import contextlib
import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from ray_ddp.checkpoint.manifest import Checkpoints
from ray_ddp.config import Config
from ray_ddp.config_file import read_settings
from ray_ddp.errors import RayDDPError, RunStopped
from ray_ddp.launch.direct import launch_direct
from ray_ddp.launch.job import Request
from ray_ddp.launch.signals import Signals
from ray_ddp.recipe import Recipe
from ray_ddp.report.terminal import Terminal
from ray_ddp.store.folder import Folder, StorageError
from ray_ddp.store.run import SUMMARY, write_json


@dataclass(frozen=True)
class Result:
    """A finished run. It can be passed wherever a run's folder is asked for."""

    path: str
    name: str
    status: str
    steps: int
    samples_per_second: float | None
    val_loss: float | None
    val_accuracy: float | None
    summary: dict[str, Any] = dataclasses.field(repr=False)  # all of summary.json

    def __fspath__(self) -> str:
        return self.path


def fit(recipe: Recipe | str | os.PathLike | None = None, **settings: Any) -> Result:
    """Train, with the flags as keywords: fit(recipe, num_workers=4, name="first").

    Raises InputError, TrainingError or RunStopped where the command exits 2, 1 or 130.
    """
    if file := settings.pop("config", None):
        settings = read_settings(file) | settings
    if isinstance(recipe, Recipe):
        return launch(Config.from_settings(settings | {"recipe": "recipe"}), recipe)
    return launch(Config.from_settings(settings | ({"recipe": recipe} if recipe else {})))


def launch(
    config: Config, recipe: Recipe | None = None, command: list[str] | None = None
) -> Result:
    started_as_rank = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    launcher = config.launcher or ("torchrun" if started_as_rank else "ray")
    request = Request(dataclasses.replace(config, launcher=launcher), recipe, command)
    speaks = launcher != "torchrun" or os.environ.get("RANK") == "0"
    terminal = Terminal()

    def explain(error: RayDDPError) -> RayDDPError:
        """Marks the run as failed or stopped, and adds how to go on."""
        if terminal.has_plan:
            _mark_ended(request.folder, error)
            if error.resumable:
                error.args = (f"{error}\n{request.how_to_resume()}",)
        return error

    with contextlib.ExitStack() as cleanup:
        signals = cleanup.enter_context(Signals())
        cleanup.callback(terminal.close)
        try:
            if launcher == "ray":
                from ray_ddp.launch.ray.driver import launch_ray

                ending = launch_ray(request, terminal, signals, cleanup)
            else:
                ending = launch_direct(request, terminal, signals, cleanup, explain)
        except RayDDPError as error:
            raise explain(error) from None
        summary = ending.summary
        if ending.stop:
            message = f"stopped and saved at step {summary['steps']}.\n{request.how_to_resume()}"
            stopped = RunStopped(message, ending.stop)
            stopped.reported = not speaks
            raise stopped
        if speaks:
            if not ending.trained:
                terminal.say("Already finished. A higher --epochs or --max-steps continues it.")
            elif summary["stopped_early"]:
                terminal.say(f"Stopped early: no better score in {summary['stale_epochs']} epochs.")
            terminal.results(summary, request.folder)
    shown = ("status", "steps", "samples_per_second", "val_loss", "val_accuracy")
    values = {name: summary[name] for name in shown}
    return Result(request.folder.location, str(request.config.name), **values, summary=summary)


def _mark_ended(folder: Folder, error: RayDDPError) -> None:
    folder.patience = 0
    status = "stopped" if isinstance(error, RunStopped) else "failed"
    with contextlib.suppress(StorageError):  # which may be the very failure
        steps = max(Checkpoints(folder).manifests(), default=0)
        write_json(folder, SUMMARY, {"status": status, "steps": steps, "error": str(error)})
