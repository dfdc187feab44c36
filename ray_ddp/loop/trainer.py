"""The training loop that every rank runs."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from ray_ddp.checkpoint.clock import Due
from ray_ddp.checkpoint.manager import CheckpointManager
from ray_ddp.checkpoint.manifest import Score
from ray_ddp.data.source import BatchSource, StepBatches
from ray_ddp.engine.engine import Engine
from ray_ddp.engine.metrics import (
    Entry,
    UnknownScore,
    added,
    chosen_score,
    means,
    non_finite_steps,
    ranking,
)
from ray_ddp.errors import Diverged
from ray_ddp.events import Evaluated, StopReason
from ray_ddp.loop.backlog import Backlog
from ray_ddp.loop.rollback import Rollback
from ray_ddp.loop.run import CallbackList, Run
from ray_ddp.loop.schedule import LearningRates
from ray_ddp.loop.sync_point import SyncPoints
from ray_ddp.loop.tracking import Tracking
from ray_ddp.loop.validator import Validator


@dataclass
class Trainer:
    run: Run
    source: BatchSource
    engine: Engine
    rates: LearningRates
    sync_points: SyncPoints
    validator: Validator | None
    checkpoints: CheckpointManager
    callbacks: CallbackList
    tracking: Tracking
    rollback: Rollback
    backlog: Backlog
    can_rescue: Callable[[], bool]  # whether this rank alone could go on from a finished step
    micro_batch_size: int
    best: str | None  # None: the default score; "": no score
    is_trial: bool  # whether a sweep decides after each evaluation if the run goes on
    stop: StopReason | None = None
    saved_step: int = 0
    _score: tuple[int, Score | None] = (0, None)  # the last evaluation's step, and its ranking
    _saved_score: Score | None = None
    _first_step: int | None = None  # of this launch, once the callbacks have started

    def fit(self) -> None:
        """Returns when the run is finished or told to stop, with its last save queued."""
        self.saved_step = self.run.step
        with self.tracking.starting():
            self.callbacks.on_start()
        self.engine.check_state()
        self.run.send_media()
        self._first_step = self.run.step
        self.sync_points.start_interval(self.run.step)
        while not (self.run.finished or self.stop):
            if self.run.evaluation_due:
                self._evaluate()
            else:
                self._train()
        if self.saved_step != self.run.step:
            self._save()
        # Never committed: until rank 0 has stored that save, another may have to make it.
        self.rollback.begin("on_end", updates=False)
        with self.engine.evaluating():
            self.callbacks.on_end()
        self.run.send_media()

    def roll_back(self) -> bool:
        """After a failure, returns to the last finished step. Tells if that can be saved."""
        if self._first_step is None or not (self.backlog.is_complete and self.rollback.restore()):
            return False
        metrics = self.engine.metrics
        metrics.pooled += metrics.take()
        with contextlib.suppress(Diverged):
            return not non_finite_steps(metrics.pooled) and self.callbacks.allows_save()
        return False

    def save_alone(self, again: bool) -> None:
        """Logs and saves after `roll_back`. With `again`, also a step whose save had begun."""
        run = self.run
        if self.sync_points.last_step != run.step:
            self._count(self.engine.metrics.pooled)
            if run.cadence.logs(run.step) and not run.evaluation_due:
                self._log({})
        is_saved = self._position == (self.saved_step, self._saved_score)
        if not is_saved or (again and self._position != (self._first_step, None)):
            self._save()

    @property
    def _position(self) -> tuple[int, Score | None]:
        """The step, and its ranking if this launch has evaluated it."""
        return self.run.step, self._score[1] if self._score[0] == self.run.step else None

    def _train(self) -> None:
        """Takes steps up to the next evaluation or stop."""
        run, progress = self.run, self.run.progress
        if self.sync_points.last_step == progress.step:  # or else an epoch has ended midway
            self.sync_points.start_interval(progress.step)
        steps = self.source.steps_after(progress.step)
        while True:
            if not progress.is_prepared:
                self._prepare_step()
            self.rollback.begin("after_step", updates=True)
            batches = None if run.stopping else next(steps, None)
            progress.is_prepared = batches is None and not run.stopping
            if batches is None:
                self.rollback.commit()
                break
            self._take_step(batches)
            progress.step += 1
            self.callbacks.after_step()
            self.rollback.commit()
            if progress.step == self.sync_points.next_step or run.stopping:
                self._sync()
                if self.stop or run.stopping or run.evaluation_due:
                    return
        if (run.stopping or run.evaluation_due) and self.sync_points.last_step != progress.step:
            self._sync()

    def _prepare_step(self) -> None:
        """What the recipe's `before_step` has done is committed, so the step need not undo it."""
        if not self.rollback.has_callbacks("before_step"):
            self.callbacks.before_step()
            return
        self.rollback.begin("before_step", updates=False)
        self.callbacks.before_step()
        self.run.progress.is_prepared = not self.run.stopping
        self.rollback.commit()

    def _take_step(self, batches: StepBatches) -> None:
        engine, step = self.engine, self.run.step
        engine.begin_step(step, batches, self.tracking.has_switched())
        self.rates.before_step(step)
        for phase in engine.phases:
            loss = engine.backward(phase)
            engine.update(phase, loss, measure_norm=self.run.cadence.logs(step + 1))
        self.rates.after_step()
        engine.end_step()

    def _sync(self) -> None:
        run, saves = self.run, self.checkpoints
        due = saves.due(with_interim=not self.can_rescue())
        if not run.stopping and self.sync_points.can_put_off(run.step, due):
            saves.check()
            self.callbacks.between_syncs()
            return
        interval = self.sync_points.sync(run.step, due, saves.is_writing)
        saves.check()
        self.stop = interval.stop
        self._count(interval.entries)
        if not interval.is_writing:
            self.backlog.forget_up_to(self.saved_step)
        self.callbacks.after_sync(interval)
        if not run.evaluation_due:  # or else the row and the checkpoint wait for the scores
            if run.cadence.logs(run.step):
                self._log({})
            due = Due.REGULAR if run.cadence.saves(run.step) else interval.save
            if due:
                self._save(not self.stop, is_interim=due is Due.INTERIM and not self.stop)
        goes_on = not (self.stop or run.stopping or run.cadence.is_over(run.step))
        if goes_on and self.tracking.finds_loss(self.saved_step):
            self._save()
            self.tracking.refuse()

    def _count(self, entries: list[Entry]) -> None:
        run, progress = self.run, self.run.progress
        progress.since_log = added(progress.since_log, entries)
        progress.since_epoch = added(progress.since_epoch, entries)
        if run.cadence.logs(run.step) or run.stopping:
            run.next_row.update(self.rates.used() | self.engine.gradient_norms())

    def _evaluate(self) -> None:
        run, progress = self.run, self.run.progress
        before, regular = progress.evaluated_step, run.cadence.evaluates_regularly(run.step)
        self.callbacks.before_evaluation()
        # A run that goes on from a stop between two evaluations must not be steered by this one.
        is_extra = not (regular or run.stopping) and run.step < run.cadence.total_steps
        self.rollback.begin("after_evaluation", updates=False, once=is_extra)
        undoes = is_extra and self.rollback.has_callbacks("after_evaluation")
        if undoes and not run.world.all(self.rollback.is_whole):
            self._save()  # from which a later launch goes on, if the evaluation cannot be undone
        try:
            with self.engine.evaluating():
                scores: dict[str, float] | StopReason = {}
                if self.validator:
                    scores = self.validator.evaluate(
                        run.model, self.callbacks.after_validation_batch
                    )
                if isinstance(scores, StopReason):
                    self.stop = scores
                    self.rollback.commit()
                    return
                progress.evaluated_step, progress.scores = run.step, scores
                for tag, text in self.validator.generated_texts().items() if self.validator else ():
                    run.log_text(tag, text)
                self.callbacks.after_evaluation()
        except UnknownScore:  # the dry run cannot know what a callback will add
            progress.evaluated_step = before
            self._save()
            raise
        is_savable = not undoes or self._keep_only_scores()
        self.rollback.commit()
        self._score = run.step, ranking(run.scores, self.best)
        if regular and (chosen := chosen_score(run.scores, self.best)):
            self.rates.after_evaluation(chosen[0], run.scores[chosen[1]])
        self._log(run.scores)
        shown = means(progress.since_epoch, "train_") | run.scores
        ends_epoch = run.cadence.ends_epoch(run.step)
        place = run.step, run.epoch, run.cadence.epochs, ends_epoch
        run.records.event(Evaluated(*place, shown, self._score[1]))
        if regular:
            progress.since_epoch = {}
        if self.is_trial:  # a run that has finished does so whatever the verdict
            self.stop = run.world.await_verdict(run.step)
        if is_savable:
            self._save(skippable=not (run.finished or self.stop))
        else:  # nor may a rescue save it
            self._saved_score = self._score[1]

    def _keep_only_scores(self) -> bool:
        """Undoes what the evaluation's callbacks did but score and log. Tells if it could."""
        run, progress = self.run, self.run.progress
        scores, logged = progress.scores, dict(run.next_row)
        is_undone = run.world.all(self.rollback.restore())
        progress.evaluated_step, progress.scores = run.step, scores
        run.next_row.update(logged)
        return is_undone

    def _log(self, scores: dict[str, float]) -> None:
        run = self.run
        row = {"step": run.step, "epoch": run.epoch} | means(run.progress.since_log, "train_")
        row |= self.rates.used() | run.next_row | scores
        run.records.metrics(row)
        self.backlog.add_row(row)
        run.progress.since_log = {}
        run.next_row.clear()

    def _save(self, skippable: bool = False, is_interim: bool = False) -> None:
        step, score = self._position
        self.engine.prepare_save()
        if self.callbacks.allows_save():
            self.run.records.flush()  # a resume must find every row up to this step
            self.backlog.add_checkpoint(step, score)
            if self.checkpoints.save(step, score, skippable, is_interim):
                self.saved_step, self._saved_score = step, score
        else:
            self.checkpoints.put_off()
