"""Asks for a launch with half the micro-batch size, where that only changes dropout's masks."""

import contextlib
from collections.abc import Iterator

from ray_ddp.check.ladder import WHOLE
from ray_ddp.engine.advice import advice_for, advised, is_out_of_memory
from ray_ddp.engine.method import Ladder
from ray_ddp.errors import OutOfMemory
from ray_ddp.parallel.batchnorm import batch_norms
from ray_ddp.parallel.running_stats import tracking_layers
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.startup.workload import Workload


@contextlib.contextmanager
def halving(
    size: int, workload: Workload, trained: TrainedModules, world: World, ladder: Ladder | None
) -> Iterator[None]:
    """Turns a lack of memory into OutOfMemory if it can, and is `advised` for all other errors."""
    config = workload.config
    try:
        with advised(size):
            yield
    except Exception as error:
        if not is_out_of_memory(error) or (size := min(size, config.batch_size)) == 1:
            raise
        norms = (*batch_norms(trained), *tracking_layers(trained))
        obstacles = (
            config.reproducible or config.allow_inexact,
            any(layer.training or workload.recipe.callbacks for layer in norms),
            ladder and (ladder.method == WHOLE or not ladder.method.is_checked),
            world.size > 1 and not world.has_own_group,  # the user's cannot be made anew
        )
        if any(obstacles):
            raise
        halved = OutOfMemory(advice_for(error, size))
        halved.smaller = -(-size // 2)
        raise halved from None
