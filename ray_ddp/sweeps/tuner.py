"""Runs a sweep's trials with Ray Tune's `Tuner`, and finds how many of them fit at once."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import psutil
from ray import tune
from ray.tune.search import Searcher

from ray_ddp.config import MAX_WORKERS, Config
from ray_ddp.errors import InputError
from ray_ddp.events import Event
from ray_ddp.launch import machine
from ray_ddp.launch.environment import environment
from ray_ddp.launch.ray import cluster, local, waiting
from ray_ddp.launch.ray.driver import local_share
from ray_ddp.launch.signals import Signals
from ray_ddp.sweeps.progress import Progress
from ray_ddp.sweeps.record import TrialRecord
from ray_ddp.sweeps.trial import Ended, Message, Shared, run_trial

TRIAL_BYTES = 1 << 30  # of this machine's memory, for a trial's process and Ray Train's controller


@dataclass(frozen=True)
class Share:
    """How many trials run at once, and the CPUs of each of their workers."""

    trials: int
    cpus: float


def share_for(
    config: Config,
    most: int,
    given: int | None,
    beside_ray_data: bool,
    emit: Callable[[Event], None],
    signals: Signals,
) -> Share:
    """`config` is the largest trial's. Raises InputError if this machine cannot take that."""
    is_here, workers = local.is_running() or config.launcher == "inline", config.workers[1]
    if is_here:
        local_share(config, lambda event: None)
        nodes = [cluster.own_node()[1]]
        if not cluster.room_for(cluster.worker_resources(config, 0.001), nodes):
            raise InputError(
                "with --launcher inline the trials train on this node, and Ray has no CPU or GPU "
                "here for them. Drop --launcher."
            )
    else:
        waiting.wait_for_standing_nodes(emit, given_up=lambda: signals.received is not None)
        nodes = cluster.free_resources()
    # Ray Data's tasks would wait for ever if the workers held all CPUs.
    nodes = [{**node, "CPU": node.get("CPU", 0) / (1 + beside_ray_data)} for node in nodes]
    least = config.cpus_per_worker or (0.001 if is_here and (given or config.use_gpu) else 1)
    room = cluster.room_for(cluster.worker_resources(config, least), nodes) // workers
    if given is None:
        room = min(room, psutil.virtual_memory().total // 2 // TRIAL_BYTES)
    elif not is_here and cluster.has_autoscaler():
        room = given
    trials = max(1, min(room, most, given or most))
    if config.cpus_per_worker:
        return Share(trials, config.cpus_per_worker)
    if is_here:
        cpus = min(nodes[0]["CPU"], machine.usable_cores()) / (trials * workers)
        return Share(trials, math.floor(cpus) or math.floor(cpus * 1000) / 1000)
    together = dataclasses.replace(config, num_workers=(min(trials * workers, MAX_WORKERS),) * 2)
    return Share(trials, max(1, cluster.even_share(together) // (1 + beside_ray_data)))


def run_trials(progress: Progress, shared: Shared, config: Config, share: Share) -> None:
    """Returns when the sweep is over.

    A trial's process holds no CPU unless it trains by itself. Its workers get theirs all at once or
    not at all, so no trials can wait for each other.
    """
    need = {cluster.own_node()[0]: cluster.NODE_SHARE}
    is_inline = config.launcher == "inline"
    need |= cluster.worker_resources(config, share.cpus) if is_inline else {}
    variables = {
        "RAY_AIR_NEW_OUTPUT": "0",  # whose banner no setting turns off
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_FORCE_TRIAL_CLEANUP_S": "2",  # after a second Ctrl-C
        "TUNE_MAX_PENDING_TRIALS_PG": str(share.trials),
    }
    trainable = tune.with_parameters(run_trial, shared=shared)
    with environment(variables):
        tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([need])),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(progress),
                num_samples=-1,
                # A script may have done anything to the process that it ran in.
                reuse_actors=not (is_inline and config.script),
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            # The sweep's own record is what resumes, so Tune's files need not last.
            run_config=tune.RunConfig(
                storage_path=str(shared.stop_files / "tune"), stop=_Stopper(progress), verbose=0
            ),
        ).fit()


class _NotPickled:
    """Tune pickles its settings, to restore an experiment."""

    def __getstate__(self) -> dict[str, object]:
        return {}


class _Searcher(_NotPickled, Searcher):
    """Gives Tune each launch of a trial, and the sweep all that those report."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(metric="message", mode="max")
        self._progress, self._trials = progress, dict[str, TrialRecord]()

    def suggest(self, trial_id: str) -> dict[str, TrialRecord] | str | None:
        if (trial := self._progress.next_trial()) is None:
            return Searcher.FINISHED if self._progress.is_over else None
        self._trials[trial_id] = trial
        return {"trial": trial}

    def on_trial_result(self, trial_id: str, result: Mapping[str, Message]) -> None:
        if trial := self._trials.get(trial_id):
            self._progress.on_message(trial, result["message"])
            if isinstance(result["message"], Ended):
                del self._trials[trial_id]

    def on_trial_complete(self, trial_id: str, result: object = None, error: bool = False) -> None:
        if trial := self._trials.pop(trial_id, None):
            self._progress.on_loss(trial)

    def save(self, checkpoint_path: str) -> None:
        pass


class _Stopper(_NotPickled, tune.Stopper):
    """Ends the trials that still wait for a process when the sweep is stopped."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def __call__(self, trial_id: str, result: object) -> bool:
        return False

    def stop_all(self) -> bool:
        self._progress.tick()
        return self._progress.is_stopping and self._progress.is_over
