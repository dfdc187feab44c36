"""When a run logs, evaluates, saves and stops."""

from dataclasses import dataclass

from ray_ddp.config import ResolvedConfig
from ray_ddp.loop.epochs import EvenEpochs, FoundEpochs

LOG_INTERVALS = (200, 100, 50, 20)  # the longest that gives some 15 points an epoch; else 10


@dataclass(frozen=True)
class Cadence:
    """Pure functions of `step`, the number of steps finished, and of where the epochs end."""

    epochs_at: EvenEpochs | FoundEpochs
    asked_steps: int | None
    asked_epochs: int  # they count only without `asked_steps`
    max_steps: int | None
    eval_every: int | None  # None: at the end of each epoch
    log_every: int
    save_every: int | None
    patience: int | None  # regular evaluations without a better score

    @classmethod
    def of(
        cls,
        config: ResolvedConfig,
        steps_per_epoch: int | None,
        ends: list[int] | None = None,
        resizes: list[list[int]] | None = None,
    ) -> "Cadence":
        """Returns a cadence that follows a stream's `ends`, or a set's `resizes`, as they grow."""
        fitting = (steps for steps in LOG_INTERVALS if 15 * steps <= (steps_per_epoch or 0))
        found = FoundEpochs([] if ends is None else ends)
        resizes = [] if resizes is None else resizes
        return cls(
            epochs_at=EvenEpochs(steps_per_epoch, resizes) if steps_per_epoch else found,
            asked_steps=config.steps,
            asked_epochs=config.epochs,
            max_steps=config.max_steps,
            eval_every=config.eval_every,
            log_every=config.log_every or next(fitting, 10),
            save_every=config.checkpoint_every,
            patience=config.early_stop_patience,
        )

    @property
    def steps_per_epoch(self) -> int | None:
        return self.epochs_at.length

    @property
    def total_steps(self) -> int:
        """The length of the schedule, which --max-steps does not shorten. It may not be `known`."""
        return self.asked_steps or self.epochs_at.end_of(self.asked_epochs)

    @property
    def last_step(self) -> int:
        total = self.total_steps
        return min(total, self.max_steps or total)

    @property
    def epochs(self) -> int | None:
        """Is None for a number of steps on a stream."""
        if not self.asked_steps:
            return self.asked_epochs
        return self.epoch(self.asked_steps) if self.steps_per_epoch else None

    def epoch(self, step: int) -> int:
        """Returns the epoch, counted from 1, that the last finished step was in."""
        return self.epochs_at.ended_by(step - 1) + 1 if step else 0

    def ends_epoch(self, step: int) -> bool:
        return step > 0 and self.epochs_at.end_of(self.epochs_at.ended_by(step)) == step

    def evaluates_regularly(self, step: int) -> bool:
        """Is false for the extra evaluation of a last step, which must not steer a longer run."""
        if self.eval_every:
            return step > 0 and step % self.eval_every == 0
        return self.ends_epoch(step)

    def evaluates(self, step: int) -> bool:
        return self.evaluates_regularly(step) or step >= self.last_step

    def evaluation_due(self, step: int, evaluated_step: int) -> bool:
        """Tells whether this step's evaluation is still to come."""
        return evaluated_step < step and self.evaluates(step)

    def logs(self, step: int) -> bool:
        return step % self.log_every == 0 or self.evaluates(step)

    def saves(self, step: int) -> bool:
        by_count = self.save_every is not None and step % self.save_every == 0
        return by_count or self.evaluates(step)

    def next_action(self, step: int) -> int:
        """Returns the first later step at which the run logs, evaluates or saves by count."""
        periods = filter(None, (self.eval_every, self.log_every, self.save_every))
        due = [step - step % period + period for period in periods]
        if not self.eval_every:
            due.append(self.epochs_at.end_of(self.epochs_at.ended_by(step) + 1))
        return min(self.last_step, *due)

    def out_of_patience(self, stale_epochs: int) -> bool:
        return self.patience is not None and stale_epochs >= self.patience

    def is_over(self, step: int, stale_epochs: int = 0) -> bool:
        """Tells whether no more steps are to be taken."""
        return step >= self.last_step or self.out_of_patience(stale_epochs)
