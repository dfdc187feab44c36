"""A launch from start to end, on one rank: open the run, train, and write the results."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from ray_ddp.config import Config
from ray_ddp.data.cpu_fallback import returned_to_cpu
from ray_ddp.engine.advice import advised
from ray_ddp.errors import RunStopped
from ray_ddp.events import RunOutcome, Summary
from ray_ddp.loop.rescue import rescue
from ray_ddp.loop.trainer import Trainer
from ray_ddp.parallel.world import World
from ray_ddp.report.trackers.group import Trackers
from ray_ddp.startup.halving import halving
from ray_ddp.startup.opening import open_run
from ray_ddp.startup.workload import Workload
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import Folder
from ray_ddp.utils import paging
from ray_ddp.utils.snapshot import unchanged
from ray_ddp.utils.torch_settings import get_torch_settings, set_torch_settings


def train(
    workload: Workload,
    world: World,
    folder: Folder,
    files: Mapping[str, bytes],
) -> RunOutcome:
    """Trains until the run is finished or stopped, and returns once all of it is written.

    Every rank calls it and gets the same outcome. Rank 0 must hold the lock of `folder`, which
    another rank uses only to save after a failure. `files` go into the folder as they are.
    """
    # The recipe may be used again in this process, and its loss must then start afresh.
    recipe = workload.recipe
    with (
        returned_to_cpu(),
        unchanged(recipe.loss if isinstance(recipe.loss, torch.nn.Module) else None),
        Trackers(workload.config, world.monitor) as trackers,
    ):
        outcome = _train(workload, world, folder, files, trackers)
        trackers.status = outcome.summary["status"]
    return outcome


def _train(
    workload: Workload,
    world: World,
    folder: Folder,
    files: Mapping[str, bytes],
    trackers: Trackers,
) -> RunOutcome:
    monitor, writer = world.monitor, BackgroundWriter()
    is_sharded = workload.config.shard != "none"
    try:
        with monitor.extend_timeout(), advised(None), paging.enabled(is_sharded):
            trainer = open_run(workload, world, folder, files, writer, trackers)
        if isinstance(trainer, RunOutcome):
            writer.close()
            return trainer
        monitor.begin_training(trainer.can_rescue, writer.is_busy)
        try:
            outcome = _finish(trainer, workload, writer)
        except BaseException as error:  # also sys.exit in a recipe
            rescue(trainer, error, folder, writer, trackers)
            raise
        finally:
            trainer.tracking.remember(trainer.rollback.before)
    except RunStopped:  # a second Ctrl-C, which waits for nothing
        raise
    except BaseException:
        with monitor.extend_timeout():
            writer.close()  # a save under way is finished
        raise
    writer.close()
    return outcome


def _finish(trainer: Trainer, workload: Workload, writer: BackgroundWriter) -> RunOutcome:
    world, config, trained = trainer.run.world, workload.config, trainer.run.strategy.trained
    deterministic = config.deterministic or (config.reproducible and config.use_gpu)
    with (
        halving(trainer.micro_batch_size, workload, trained, world, trainer.engine.ladder),
        _while_training(trainer, deterministic, config.compile),
    ):
        trainer.fit()
    with world.monitor.extend_timeout():
        summary = _write_results(trainer, config)
        writer.wait()
        # The broadcast also keeps every rank here until rank 0 has written all it has.
        stop = None if trainer.run.finished else trainer.stop
        return RunOutcome(stop, world.broadcast(summary))


@contextlib.contextmanager
def _while_training(trainer: Trainer, deterministic: bool, compiles: bool) -> Iterator[None]:
    """Undoes its settings afterwards, since an inline run shares its process with the caller."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(trainer.engine.compile_clock.running())
        if compiles:  # or else a hook that a callback adds to a layer would never be called
            stack.enter_context(torch._dynamo.config.patch(skip_nnmodule_hook_guards=False))
        stack.callback(trainer.run.records.flush)
        stack.callback(trainer.source.close)
        if trainer.validator:
            stack.callback(trainer.validator.close)
        if deterministic:
            stack.callback(set_torch_settings, get_torch_settings())
            torch.use_deterministic_algorithms(True)
        yield


def _write_results(trainer: Trainer, config: Config) -> Summary:
    """Queues the last files, and returns the summary."""
    run = trainer.run
    summary = {
        "status": "finished" if run.finished else "stopped",
        "steps": run.step if run.finished else trainer.saved_step,
        "samples_per_second": None,
        "val_loss": None,
        "val_accuracy": None,
        "val_samples": 0,
        **(run.scores if run.progress.evaluated_step == run.step else {}),
        "stopped_early": run.finished and run.step < run.cadence.last_step,
        "workers": run.world.size,
        "micro_batch_size": trainer.micro_batch_size,
        "sync": run.strategy.reducer.name,
        "bytes_per_step": run.strategy.reducer.bytes_per_step(),
        "allow_inexact": config.allow_inexact,
        **run.summary,
    }
    if run.finished:
        trainer.checkpoints.save_final_weights()
    run.records.summary(summary)
    return summary
