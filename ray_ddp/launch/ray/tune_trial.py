"""`fit` in a trial of the user's own Tuner: it reports each evaluation, and obeys the scheduler."""

import dataclasses
import threading
import time
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from ray import tune

from ray_ddp.checkpoint.manifest import Checkpoints
from ray_ddp.config import Config, TrialInfo
from ray_ddp.events import Evaluated, Event, Summary
from ray_ddp.launch.ray import _compat, cluster
from ray_ddp.launch.ray.checkpoints import Reference
from ray_ddp.launch.spec import LaunchRequest, stem_of
from ray_ddp.launch.steering import Steering
from ray_ddp.store.folder import open_folder

if TYPE_CHECKING:
    from ray_ddp.launch.fit import Result

_calls = threading.local()  # Tune runs a trial's function on a new thread each time


def launch_in_trial(
    request: LaunchRequest, launch: Callable[[LaunchRequest], "Result"]
) -> "Result":
    """Raises SystemExit, as `tune.report` does, once a run that Tune stops or pauses is saved."""
    call = _calls.count = getattr(_calls, "count", -1) + 1
    trial, checkpoint = tune.get_context().get_trial_id(), tune.get_checkpoint()
    given = checkpoint and Reference.read(checkpoint)
    given = given if given and given.call == call else None
    config = _named(_placed(request.given), trial, call, given)
    tuner = f"-{zlib.crc32(tune.get_context().get_experiment_name().encode()):08x}"
    info = dataclasses.replace(config.trial or TrialInfo(), labels=(str(config.name),), tuner=tuner)
    config = dataclasses.replace(config, trial=info)
    request = LaunchRequest(config, request.recipe, steering=(steering := Steering()))
    reported = given.step if given else -1

    def report(step: int, scores: Summary) -> None:
        nonlocal reported
        if step > reported:  # a restart may evaluate a step again
            reported, run = step, request.folder.location
            Reference(run, step, trial, call).report(scores | {"step": step, "run": run})

    def goes_on(event: Event | None) -> bool:
        if isinstance(event, Evaluated):
            report(event.step, event.scores | {"epoch": event.epoch})
        return True

    with _compat.trial_kept_alive(config.timeout), steering.by(goes_on):
        result = launch(request)
    if reported < 0:  # the run was finished already
        scores = {n: v for n, v in result.summary.items() if n.startswith("val_") and v is not None}
        report(result.steps, scores)
    return result


def _placed(config: Config) -> Config:
    """Workers use the CPUs that Tune has given to the trial, since trials may hold all others."""
    own = tune.get_context().get_trial_resources().required_resources
    fits = config.workers == (1, 1) and (own.get("GPU") or not config.use_gpu)
    if fits and not (config.launcher or config.address):
        config = dataclasses.replace(config, launcher="inline")
    if config.cpus_per_worker or not own.get("CPU"):
        return config
    cpus = max(0.001, own["CPU"] / config.workers[1])
    trial = TrialInfo(node=cluster.own_node()[0])
    return dataclasses.replace(config, cpus_per_worker=cpus, trial=trial)


def _named(config: Config, trial: str, call: int, given: Reference | None) -> Config:
    """A trial that goes on comes to its run again, and one with another's checkpoint forks that."""
    if given and given.trial == trial:
        name = str(open_folder(given.run)).rpartition("/")[2]
        return dataclasses.replace(config, name=name, fork_from=None)
    name = config.name or f"{stem_of(config.script or config.recipe)}-{trial}{-call or ''}"
    if given is None:
        return dataclasses.replace(config, name=name)
    name = f"{name}-from-{given.trial}-at-{given.step}"
    return dataclasses.replace(config, name=name, fork_from=_saved(given, config.storage_timeout))


def _saved(reference: Reference, seconds: float) -> str:
    """Returns the checkpoint once it is written, or its run if that has only later ones by now."""
    checkpoints, deadline = Checkpoints(open_folder(reference.run)), time.monotonic() + seconds
    while max(steps := checkpoints.manifests(), default=0) < reference.step:
        if time.monotonic() > deadline:
            break
        time.sleep(0.2)
    return reference.location if reference.step in steps else reference.run
