"""After a failure, one of the ranks that are left saves the last finished step."""

import logging

from ray_ddp.errors import DataUnavailable, OutOfMemory, RunStopped, TrainingError
from ray_ddp.loop.trainer import Trainer
from ray_ddp.report.jsonl import last_logged_step
from ray_ddp.report.run_log import FolderLog
from ray_ddp.report.trackers.group import Trackers
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import Folder

logger = logging.getLogger(__name__)


def rescue(
    trainer: Trainer,
    error: BaseException,
    folder: Folder,
    writer: BackgroundWriter,
    trackers: Trackers,
) -> None:
    """Offers this rank's state, and saves it if this rank is chosen. The trainer is then spent.

    The engine's own errors leave nothing to save if they are about the state or the storage.
    """
    run, world = trainer.run, trainer.run.world
    monitor, is_writer = world.monitor, world.rank == 0
    is_ours = isinstance(error, TrainingError | RunStopped)
    if not trainer.can_rescue() or (
        is_ours and not isinstance(error, DataUnavailable | OutOfMemory)
    ):
        return
    with world.isolated(), monitor.extend_timeout(), trainer.rollback.leaving_users_objects():
        try:
            is_chosen = trainer.roll_back() and monitor.offer_rescue(error, run.step)
            if is_chosen:
                if not is_writer:
                    _take_over(trainer, folder, writer, trackers)
                trainer.save_alone(again=not is_writer)
                run.records.flush()
                writer.close()
                writer.check()
                monitor.end_rescue(saved=True)
        except RunStopped:  # a second Ctrl-C
            raise
        except Exception as failure:
            logger.warning("Note: step %d could not be saved: %s", run.step, failure)
            monitor.end_rescue(saved=False)


def _take_over(
    trainer: Trainer, folder: Folder, writer: BackgroundWriter, trackers: Trackers
) -> None:
    """Makes this rank the one that writes, and queues what rank 0 had left to store."""
    run, backlog, logged = trainer.run, trainer.backlog, last_logged_step(folder)
    first_step = min(logged, run.step) + 1
    run.records = FolderLog(folder, first_step, writer, run.world.monitor, trackers)
    for row in backlog.rows:
        if row["step"] >= first_step:
            run.records.metrics(row)
    run.records.flush()
    trainer.checkpoints.take_over(folder)
    if (best := backlog.best) and best.step < run.step:
        trainer.checkpoints.write(best)
    backlog.best = None
