"""The training loop that every rank runs."""

from dataclasses import dataclass

from ray_ddp.checkpoint.manager import CheckpointManager
from ray_ddp.checkpoint.manifest import Score
from ray_ddp.data.source import BatchSource
from ray_ddp.engine.evaluator import Evaluator
from ray_ddp.engine.metrics import UnknownScore, chosen_score, means, merged, ranking
from ray_ddp.engine.run import CallbackList, Run
from ray_ddp.engine.schedule import LearningRates
from ray_ddp.engine.scored_weights import ScoredWeights
from ray_ddp.engine.state import TrainState
from ray_ddp.engine.step import TrainStep
from ray_ddp.engine.sync_point import SyncPoints
from ray_ddp.events import Evaluated, StopReason


@dataclass
class Trainer:
    run: Run
    source: BatchSource
    train_step: TrainStep
    rates: LearningRates
    scored: ScoredWeights
    sync_points: SyncPoints
    evaluator: Evaluator | None
    state: TrainState
    checkpoints: CheckpointManager
    callbacks: CallbackList
    best: str | None  # None: the default score; "": no score
    stop: StopReason | None = None
    saved_step: int = 0

    def fit(self) -> None:
        """Returns when the run is finished or told to stop, with its last save queued."""
        self.saved_step = self.run.step
        self.callbacks.on_start()
        self.state.check()
        while not (self.run.finished or self.stop):
            if self.run.evaluation_due:
                self._evaluate()
            else:
                self._train()
        if self.saved_step != self.run.step:
            self._save()
        with self.scored.evaluating():
            self.callbacks.on_end()

    def _train(self) -> None:
        """Takes steps up to the next evaluation, stop or epoch."""
        run, progress = self.run, self.run.progress
        self.sync_points.start_interval(progress.step)
        for batches in self.source.steps_after(progress.step):
            self.callbacks.before_step()
            if run.stopping:
                break
            self.train_step(progress.step, batches, run.cadence.logs(progress.step + 1))
            progress.step += 1
            self.callbacks.after_step()
            if progress.step == self.sync_points.next_step or run.stopping:
                self._sync()
                if self.stop or run.stopping or run.evaluation_due:
                    return
        if self.sync_points.last_step != progress.step:
            self._sync()

    def _sync(self) -> None:
        run, progress = self.run, self.run.progress
        interval = self.sync_points.sync(run.step, self.checkpoints.seconds_since_save)
        self.checkpoints.check()
        self.stop = interval.stop
        progress.since_log = merged([progress.since_log, interval.sums])
        progress.since_epoch = merged([progress.since_epoch, interval.sums])
        if run.cadence.logs(run.step) or run.stopping:
            run.next_row.update(self.train_step.figures())
        self.callbacks.after_sync(interval)
        if not run.evaluation_due:  # or else the row and the checkpoint wait for the scores
            if run.cadence.logs(run.step):
                self._log({})
            if run.cadence.saves(run.step, interval.seconds_since_save):
                self._save(skippable=not self.stop)

    def _evaluate(self) -> None:
        run, progress = self.run, self.run.progress
        before, regular = progress.evaluated_step, run.cadence.evaluates_regularly(run.step)
        self.callbacks.before_evaluation()
        try:
            with self.scored.evaluating():
                scores: dict[str, float] | StopReason = {}
                if self.evaluator:
                    scores = self.evaluator.evaluate(
                        run.model, self.callbacks.after_validation_batch
                    )
                if isinstance(scores, StopReason):
                    self.stop = scores
                    return
                progress.evaluated_step, progress.scores = run.step, scores
                self.callbacks.after_evaluation()
        except UnknownScore:  # the dry run cannot know what a callback will add
            progress.evaluated_step = before
            self._save()
            raise
        if regular and (chosen := chosen_score(run.scores, self.best)):
            self.rates.after_evaluation(chosen[0], run.scores[chosen[1]])
        self._log(run.scores)
        shown = means(progress.since_epoch, "train_") | run.scores
        ends_epoch = run.cadence.ends_epoch(run.step)
        run.records.event(Evaluated(run.step, run.epoch, run.cadence.epochs, ends_epoch, shown))
        if regular:
            progress.since_epoch = {}
        self._save(ranking(run.scores, self.best), skippable=not (run.finished or self.stop))

    def _log(self, scores: dict[str, float]) -> None:
        run = self.run
        row = {"step": run.step, "epoch": run.epoch} | means(run.progress.since_log, "train_")
        run.records.metrics(row | self.rates.used() | run.next_row | scores)
        run.progress.since_log = {}
        run.next_row.clear()

    def _save(self, score: Score | None = None, skippable: bool = False) -> None:
        self.run.strategy.follow_freezing()
        self.run.strategy.buffers.share_statistics()
        if self.callbacks.allows_save():
            self.run.records.flush()  # a resume must find every row up to this step
            if self.checkpoints.save(self.run.step, score, skippable):
                self.saved_step = self.run.step
