"""The training loop that every rank runs.

Ranks step freely between meetings. A meeting, a few times a second, is where they pool their
metrics and agree to log, save or stop, so that no step pays for any of that.
"""

import time
from typing import NamedTuple

from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching, StepSampler, evaluation_batches
from ray_ddp.engine import saving
from ray_ddp.engine.divergence import Divergence
from ray_ddp.engine.evaluation import evaluate, mistaken_images, ranking
from ray_ddp.engine.pace import WARM_UP_STEPS, Clocks, Pace
from ray_ddp.engine.position import Position, is_over, last_step
from ray_ddp.engine.profiling import Profiler
from ray_ddp.engine.replica import check_equal, make_equal
from ray_ddp.engine.schedule import SHAPES, Shape, lr_factor
from ray_ddp.engine.stepper import Stepper
from ray_ddp.engine.tally import Sums, means, merged
from ray_ddp.engine.workload import Workload
from ray_ddp.recipe import with_options
from ray_ddp.report.recorder import Recorder

MEETING_SECONDS = 0.25
MOST_STEPS_APART = 100
FIRST_TIME_GRACE = 1800.0  # seconds, for compiling and for starting loader processes
LOG_INTERVALS = (200, 100, 50, 20)  # the longest that gives some 15 points an epoch; else 10


class Report(NamedTuple):
    """What a rank brings to a meeting."""

    sums: Sums
    bad_steps: set[int]
    clocks: Clocks
    stop: int
    save_due: bool
    step_seconds: float


class Loop:
    def __init__(
        self,
        workload: Workload,
        batching: Batching,
        stepper: Stepper,
        position: Position,
        recorder: Recorder | None,
    ) -> None:
        self.workload, self.config, self.batching = workload, workload.config, batching
        self.stepper, self.position, self.recorder = stepper, position, recorder
        self.group, self.link, self.model = stepper.group, stepper.group.link, stepper.model
        config, group, recipe = self.config, self.group, workload.recipe
        self.seed, self.epoch_steps = config.seed or 0, batching.steps_per_epoch
        self.last_step = last_step(config, self.epoch_steps)
        self.log_every = config.log_every or next(
            (steps for steps in LOG_INTERVALS if 15 * steps <= self.epoch_steps), 10
        )
        self.shape: Shape = (
            with_options(recipe.schedule, config.options)
            if config.schedule is None and callable(recipe.schedule)
            else SHAPES[config.schedule or "constant"]
        )
        collate = recipe.collate and with_options(recipe.collate, config.options)
        loading = self.seed, group.device, collate, config.loader_workers
        self.sampler = StepSampler(
            batching, group.rank, group.size, self.seed, config.sync_batchnorm
        )
        self.train_loader = Loader(workload.train, self.sampler, *loading)
        self.val_loader = None
        if workload.val is not None:
            size = batching.micro_batch_size
            batches = evaluation_batches(len(workload.val), size, group.rank, group.size)
            self.val_loader = Loader(workload.val, batches, *loading)
        self.profiler = Profiler(self.last_step - position.step) if config.profile else None
        self.pace = Pace(group.size)
        self.divergence = Divergence(self.model)
        self.stop = 0
        self.saved_step, self._saved_at = position.step, time.monotonic()
        self._met_step, self._met_at, self._steps_apart = position.step, 0.0, 1
        self._sizes_seen: set[int] = set()
        self._evaluated_before = False

    @property
    def finished(self) -> bool:
        at = self.position
        over = is_over(self.config, self.epoch_steps, at.step, at.stale_epochs)
        return over and not self._evaluation_due()

    def run(self) -> None:
        """Returns when the run is over or has been told to stop, with its last step saved."""
        try:
            while not (self.finished or self.stop):
                if self._evaluation_due():
                    self._evaluate()
                else:
                    self._train()
            if self.finished and self._diverging():
                raise self.divergence.error()
            if self.saved_step != self.position.step:
                self._save()
        finally:
            for loader in filter(None, (self.train_loader, self.val_loader)):
                loader.close()

    def _train(self) -> None:
        """Up to the next evaluation or stop."""
        position = self.position
        self.model.train()
        self.sampler.start_at(position.step)
        batches = iter(self.train_loader)
        self.pace.resume()
        self._met_at = time.perf_counter()
        while not (self.stop or self._evaluation_due()):
            meeting = self._next_meeting()
            while position.step < meeting:
                size = self.batching.size(position.step)
                self.link.grace = 0.0 if size in self._sizes_seen else FIRST_TIME_GRACE
                self._sizes_seen.add(size)
                if self.profiler:
                    self.profiler.before_step()
                count, factor = len(self.sampler.slots(size)), self._lr_factor(position.step)
                position.step += 1
                logged = position.step == meeting and (self._log_due() or self._evaluation_due())
                self.stepper.step(batches, count, size, factor, measure_norm=logged)
            self._meet()
            self.link.grace = 0.0

    def _lr_factor(self, step: int) -> float:
        return lr_factor(self.shape, step, self.config.warmup_steps or 0, self.position.horizon)

    def _evaluation_due(self) -> bool:
        step = self.position.step
        at_end = step % self.epoch_steps == 0 or step >= self.last_step
        return at_end and self.position.evaluated_step < step

    def _log_due(self) -> bool:
        return self.position.step % self.log_every == 0

    def _next_meeting(self) -> int:
        step = self.position.step
        periods = filter(None, (self.epoch_steps, self.log_every, self.config.checkpoint_every))
        return min(
            step + self._steps_apart, self.last_step, *(step - step % n + n for n in periods)
        )

    def _meet(self) -> None:
        position, stepper, config = self.position, self.stepper, self.config
        steps = range(self._met_step + 1, position.step + 1)
        sums, bad_steps = stepper.tally.drain()
        clocks = Clocks(
            stepper.samples, stepper.data_seconds, stepper.compute_seconds, stepper.strategy.seconds
        )
        save_due = time.monotonic() - self._saved_at > 60 * config.checkpoint_minutes
        step_seconds = (time.perf_counter() - self._met_at) / len(steps)
        reports: list[Report] = self.group.gather_small(
            Report(sums, bad_steps, clocks, self.link.stop, save_due, step_seconds)
        )
        self._met_step, self._met_at = position.step, time.perf_counter()
        stretch = self.pace.read(len(steps), [report.clocks for report in reports])
        if self.pace.now.steps >= WARM_UP_STEPS:
            fitting = int(MEETING_SECONDS / max(report.step_seconds for report in reports))
            self._steps_apart = max(1, min(fitting, 2 * self._steps_apart, MOST_STEPS_APART))
        self.divergence.observe(steps, set().union(*(report.bad_steps for report in reports)))
        self.stop = _agreed([report.stop for report in reports])
        sums = merged(report.sums for report in reports)
        position.since_log = merged([position.since_log, sums])
        position.since_epoch = merged([position.since_epoch, sums])
        if self.recorder:
            self.recorder.check()
            overall = self.pace.overall()
            self.link.emit(
                "progress",
                step=position.step,
                loss=means(sums).get("loss", float("nan")),
                samples_per_second=stretch.figures()["samples_per_second"],
                step_seconds=overall.seconds / overall.steps,
            )
        if self._evaluation_due():
            return  # which logs and saves
        if self._log_due():
            self._log({})
        every = config.checkpoint_every
        if reports[0].save_due or (every and position.step % every == 0):
            self._save()

    def _evaluate(self) -> None:
        position, scores = self.position, {}
        if self.stepper.strategy.name != "none":
            check_equal(self.group, self.model, position.step)
        self.divergence.check_weights(position.step)
        if self.val_loader:
            make_equal(self.group, self.model.buffers())
            with self.link.patient(0 if self._evaluated_before else FIRST_TIME_GRACE):
                result = evaluate(self.model, self.stepper.objective, self.val_loader, self.group)
            self._evaluated_before = True
            if result is None:
                self.stop = _agreed(self.group.gather_small(self.link.stop))
                return
            scores = result.scores
            if self.recorder:
                images = mistaken_images(self.workload.val, result.worst, self.seed)
                classes = self.workload.info.classes
                self.recorder.pictures(position.step, result.confusion, images, classes)
        position.evaluated_step, position.scores = position.step, scores
        score = ranking(scores, self.workload.recipe.best)
        self._log(scores)
        if self.recorder:
            epoch = means(position.since_epoch, "train_") | scores
            self.link.emit("epoch", step=position.step, epoch=self._epoch(), **epoch)
        # Only whole epochs count, so that --max-steps does not change when a run stops early.
        if position.step % self.epoch_steps == 0:
            position.since_epoch = {}
            best = position.best_epoch_score
            if score and (best is None or score[0] > best[0]):
                position.best_epoch_score, position.stale_epochs = score, 0
            elif scores:
                position.stale_epochs += 1
        self._save(score)

    def _epoch(self) -> int:
        return -(-self.position.step // self.epoch_steps)

    def _log(self, scores: dict[str, float]) -> None:
        position, stepper = self.position, self.stepper
        if self.recorder:
            row: dict[str, float] = {"step": position.step, "epoch": self._epoch()}
            row |= means(position.since_log, "train_")
            row["lr"] = stepper.base_rates[0] * self._lr_factor(position.step - 1)
            if stepper.gradient_norm is not None:
                row["grad_norm"] = stepper.gradient_norm.item()
            self.recorder.log(row | self.pace.since_log().figures() | scores)
        position.since_log = {}

    def _diverging(self) -> bool:
        """With a loss scaler, a step whose loss overflowed was skipped and did no harm."""
        return bool(self.divergence.since) and not self.stepper.scaler.is_enabled()

    def _save(self, score: list[float] | None = None) -> None:
        if self._diverging() or self.config.timing_only:
            return
        make_equal(self.group, self.model.buffers())
        self.divergence.check_weights(self.position.step)
        saving.save(self.stepper, self.recorder, self.position, score)
        self.saved_step, self._saved_at = self.position.step, time.monotonic()


def _agreed(stops: list[int]) -> int:
    """A signal outranks a hand-over."""
    return max(filter(None, stops), default=0)
