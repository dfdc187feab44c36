"""What a recipe cannot ask of a stream, whose length is not known."""

import dis
import types

from ray_ddp.config import ResolvedConfig
from ray_ddp.errors import InputError
from ray_ddp.recipe import Recipe


def check_for_stream(recipe: Recipe, config: ResolvedConfig) -> None:
    """Raises InputError if the recipe cannot train on a stream with these settings."""
    if recipe.sample_weights:
        raise InputError(
            "sample_weights draws from the whole training set, which is a stream. Drop it, and let "
            "the stream repeat or leave out samples."
        )
    if what := needing_total(recipe, config):
        raise InputError(
            f"{what} needs the run's length, and a stream's is not known before its end. Give it "
            "as --steps."
        )


def needing_total(recipe: Recipe, config: ResolvedConfig) -> str | None:
    """Names the schedule if it needs the run's length, and --steps does not give that."""
    if config.schedule is None and callable(recipe.schedule):
        what, needs_total = "the recipe's schedule", reads_total(recipe.schedule)
    elif recipe.scheduler and config.scheduler_interval != "epoch":
        what, needs_total = "the recipe's scheduler", reads_total(recipe.scheduler)
    else:
        what, needs_total = f"the {config.schedule} schedule", config.schedule != "constant"
    return what if needs_total and not config.steps else None


def reads_total(function: object) -> bool:
    """Is false only for a plain function that never mentions its second parameter."""
    if not isinstance(function, types.FunctionType) or function.__code__.co_argcount < 2:
        return True
    code = function.__code__
    named = (each.argval for each in dis.get_instructions(code) if "FAST" in each.opname)
    used = {name for each in named for name in (each if isinstance(each, tuple) else [each])}
    return code.co_varnames[1] in {*used, *code.co_cellvars}
