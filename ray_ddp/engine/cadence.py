"""When a run logs, evaluates, saves and stops."""

from dataclasses import dataclass

from ray_ddp.config import ResolvedConfig

LOG_INTERVALS = (200, 100, 50, 20)  # the longest that gives some 15 points an epoch; else 10


@dataclass(frozen=True)
class Cadence:
    """Pure functions of `step`, the number of steps finished."""

    steps_per_epoch: int
    total_steps: int  # the length of the schedule, which --max-steps does not shorten
    eval_every: int
    last_step: int
    log_every: int
    save_every: int | None
    save_seconds: float
    patience: int | None  # regular evaluations without a better score

    @classmethod
    def of(cls, config: ResolvedConfig, steps_per_epoch: int) -> "Cadence":
        total = config.steps or config.epochs * steps_per_epoch
        log_every = next((steps for steps in LOG_INTERVALS if 15 * steps <= steps_per_epoch), 10)
        return cls(
            steps_per_epoch=steps_per_epoch,
            total_steps=total,
            eval_every=config.eval_every or steps_per_epoch,
            last_step=min(total, config.max_steps or total),
            log_every=config.log_every or log_every,
            save_every=config.checkpoint_every,
            save_seconds=60 * config.checkpoint_minutes,
            patience=config.early_stop_patience,
        )

    @property
    def epochs(self) -> int:
        return self.epoch(self.total_steps)

    def epoch(self, step: int) -> int:
        """Returns the epoch, counted from 1, that the last finished step was in."""
        return -(-step // self.steps_per_epoch)

    def ends_epoch(self, step: int) -> bool:
        return step > 0 and step % self.steps_per_epoch == 0

    def evaluates_regularly(self, step: int) -> bool:
        """Is false for the extra evaluation of a last step, which must not steer a longer run."""
        return step > 0 and step % self.eval_every == 0

    def evaluates(self, step: int) -> bool:
        return self.evaluates_regularly(step) or step >= self.last_step

    def evaluation_due(self, step: int, evaluated_step: int) -> bool:
        """Tells whether this step's evaluation is still to come."""
        return evaluated_step < step and self.evaluates(step)

    def logs(self, step: int) -> bool:
        return step % self.log_every == 0 or self.evaluates(step)

    def saves(self, step: int, seconds_since_save: float = 0.0) -> bool:
        by_count = self.save_every is not None and step % self.save_every == 0
        return by_count or seconds_since_save > self.save_seconds or self.evaluates(step)

    def next_action(self, step: int) -> int:
        """Returns the first later step at which the run logs, evaluates or saves by count."""
        periods = filter(None, (self.eval_every, self.log_every, self.save_every))
        return min(self.last_step, *(step - step % period + period for period in periods))

    def out_of_patience(self, stale_epochs: int) -> bool:
        return self.patience is not None and stale_epochs >= self.patience

    def is_over(self, step: int, stale_epochs: int = 0) -> bool:
        """Tells whether no more steps are to be taken."""
        return step >= self.last_step or self.out_of_patience(stale_epochs)
