"""A trial's process. It launches the run, passes its events to Tune, and stops it when told to.

It is on the sweep's own machine, where the recipe, the data and the credentials are.
"""

import dataclasses
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ray import tune

from ray_ddp.errors import Diverged, RayDDPError, RunStopped, users_traceback
from ray_ddp.events import Evaluated, Event, Notice, StepsTaken, WarningRaised
from ray_ddp.launch.capture import notes_and_warnings_sent_to
from ray_ddp.launch.fit import launch
from ray_ddp.launch.ray.driver_process import DriverProcess
from ray_ddp.launch.ray.tune_trial import final_scores
from ray_ddp.launch.steering import Steering
from ray_ddp.packaging.bundle import open_bundle, open_script, spec_in
from ray_ddp.recipe import Recipe
from ray_ddp.script.spec import Script
from ray_ddp.sweeps.plan import Plan
from ray_ddp.sweeps.record import Status, TrialRecord

PROGRESS_SECONDS = 1.0


@dataclass(frozen=True)
class Ended:
    """A trial's last message. WAITING says that the cluster had no room for its workers."""

    status: Status
    error: str | None = None


Message: TypeAlias = Event | Ended | None  # None is a trial's first


@dataclass(frozen=True)
class Shared:
    """What every trial's process gets. It goes through Ray's object store, and into no file."""

    plan: Plan
    bundle: bytes
    driver: DriverProcess
    variables: dict[str, str]
    fork_server: str | None
    stop_files: Path  # a trial stops once this folder has a file of its name


def run_trial(config: dict[str, TrialRecord], shared: Shared) -> None:
    """Is Tune's trainable. Each of its reports is one `Message`."""
    trial, told_at = config["trial"], 0.0
    steering = Steering(driver=shared.driver, fork_server=shared.fork_server)

    def goes_on(event: Event | None) -> bool:
        nonlocal told_at
        if isinstance(event, StepsTaken) and time.monotonic() - told_at > PROGRESS_SECONDS:
            told_at = time.monotonic()
            _report(event)
        elif isinstance(event, Evaluated | WarningRaised | Notice):
            _report(event)
        return not (shared.stop_files / trial.name).exists()

    _report(None)
    try:
        os.environ.update(shared.variables)
        shared.driver.imitate()
        plan, trained = _opened(shared)
        request = plan.request(trial, trained, steering)
        with steering.by(goes_on), notes_and_warnings_sent_to(steering.events.put):
            result = launch(request)
        _report(Evaluated(result.steps, 0, None, True, final_scores(result.summary)))
        ended = Ended(Status.FINISHED)
    except RunStopped:
        ended = Ended(Status.STOPPED)
    except RayDDPError as error:
        status = Status.DIVERGED if isinstance(error, Diverged) else Status.FAILED
        ended = Ended(Status.WAITING if error.lacks_workers else status, str(error))
    except Exception as error:
        ended = Ended(Status.FAILED, users_traceback(error))
    _report(ended)
    if ended.status is Status.FAILED:  # so that no other trial gets a process with a broken GPU
        raise RuntimeError(f"{trial.name} has failed")


def _report(message: Message) -> None:
    """Returns once the sweep has acted on the message."""
    tune.report({"message": message})


def _opened(shared: Shared) -> tuple[Plan, Recipe | Script | None]:
    """Returns the code as it was when the sweep began, even if its files have been edited since."""
    plan = shared.plan
    if "script" in plan.given:
        return plan, open_script(shared.bundle)
    if spec := spec_in(shared.bundle, str(plan.given.get("recipe", "digits"))):
        return dataclasses.replace(plan, given={**plan.given, "recipe": spec}), None
    return plan, open_bundle(shared.bundle)
