"""Where a run stands. With the weights and the optimizer, it is all that a checkpoint carries."""

from dataclasses import dataclass, field

from ray_ddp.config import Config
from ray_ddp.engine.tally import Sums


@dataclass
class Position:
    step: int = 0
    horizon: int = 0  # steps that the schedule spans
    evaluated_step: int = 0
    scores: dict[str, float] = field(default_factory=dict)  # of that evaluation
    best_epoch_score: list[float] | None = None
    stale_epochs: int = 0  # since that score
    since_log: Sums = field(default_factory=dict)
    since_epoch: Sums = field(default_factory=dict)


def last_step(config: Config, steps_per_epoch: int) -> int:
    total = (config.epochs or 1) * steps_per_epoch
    return min(total, config.max_steps or total)


def is_over(config: Config, steps_per_epoch: int, step: int, stale_epochs: int) -> bool:
    patience = config.early_stop_patience
    out_of_patience = patience is not None and stale_epochs >= patience
    return out_of_patience or step >= last_step(config, steps_per_epoch)
