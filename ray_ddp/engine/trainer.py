"""The training loop that every rank runs."""

from dataclasses import dataclass

from ray_ddp.checkpoint.manager import CheckpointManager
from ray_ddp.checkpoint.manifest import Score
from ray_ddp.data.source import BatchSource
from ray_ddp.engine.evaluator import Evaluator
from ray_ddp.engine.metrics import means, merged, ranking
from ray_ddp.engine.run import CallbackList, Run
from ray_ddp.engine.step import TrainStep
from ray_ddp.engine.sync_point import SyncPoints
from ray_ddp.events import Evaluated, StopReason


@dataclass
class Trainer:
    run: Run
    source: BatchSource
    train_step: TrainStep
    sync_points: SyncPoints
    evaluator: Evaluator | None
    checkpoints: CheckpointManager
    callbacks: CallbackList
    best: str | None
    stop: StopReason | None = None
    saved_step: int = 0

    def fit(self) -> None:
        """Returns when the run is finished or told to stop, with its last save queued."""
        self.saved_step = self.run.step
        self.callbacks.on_start()
        while not (self.run.finished or self.stop):
            if self.run.evaluation_due:
                self._evaluate()
            else:
                self._train()
        if self.saved_step != self.run.step:
            self._save()
        self.callbacks.on_end()

    def _train(self) -> None:
        """Takes steps up to the next evaluation or stop."""
        run, progress = self.run, self.run.progress
        run.model.train()
        self.sync_points.start_interval(progress.step)
        for batches in self.source.steps_after(progress.step):
            self.callbacks.before_step()
            self.train_step(progress.step, batches, run.cadence.logs(progress.step + 1))
            progress.step += 1
            self.callbacks.after_step()
            if progress.step == self.sync_points.next_step or run.stopping:
                self._sync()
                if self.stop or run.stopping or run.evaluation_due:
                    return

    def _sync(self) -> None:
        run, progress = self.run, self.run.progress
        interval = self.sync_points.sync(run.step, self.checkpoints.seconds_since_save)
        self.checkpoints.check()
        self.stop = interval.stop
        progress.since_log = merged([progress.since_log, interval.sums])
        progress.since_epoch = merged([progress.since_epoch, interval.sums])
        if run.cadence.logs(run.step) and self.train_step.gradient_norm is not None:
            run.log("grad_norm", self.train_step.gradient_norm.item())
        self.callbacks.after_sync(interval)
        if not run.evaluation_due:  # or else the row and the checkpoint wait for the scores
            if run.cadence.logs(run.step):
                self._log({})
            if run.cadence.saves(run.step, interval.seconds_since_save):
                self._save()

    def _evaluate(self) -> None:
        run, progress, scores = self.run, self.run.progress, {}
        self.callbacks.before_evaluation()
        if self.evaluator:
            run.strategy.broadcast_buffers()
            result = self.evaluator.evaluate(run.model, self.callbacks.after_validation_batch)
            if isinstance(result, StopReason):
                self.stop = result
                return
            scores = result
        progress.evaluated_step, progress.scores = run.step, scores
        self.callbacks.after_evaluation()
        self._log(scores)
        ends_epoch = run.cadence.ends_epoch(run.step)
        shown = means(progress.since_epoch, "train_") | scores
        run.records.event(Evaluated(run.step, run.epoch, run.cadence.epochs, ends_epoch, shown))
        if ends_epoch:
            progress.since_epoch = {}
        self._save(ranking(scores, self.best))

    def _log(self, scores: dict[str, float]) -> None:
        run = self.run
        row = {"step": run.step, "epoch": run.epoch} | means(run.progress.since_log, "train_")
        row["lr"] = float(run.optimizer.param_groups[0]["lr"])
        run.records.metrics(row | run.next_row | scores)
        run.progress.since_log = {}
        run.next_row.clear()

    def _save(self, score: Score | None = None) -> None:
        self.run.strategy.broadcast_buffers()
        if self.callbacks.allows_save():
            self.run.records.flush()  # a resume must find every row up to this step
            self.checkpoints.save(self.run.step, score)
            self.saved_step = self.run.step
