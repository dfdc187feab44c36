"""What a recipe cannot ask of a stream, whose length is not known."""

import contextlib
import dis
import types
from collections.abc import Iterator, Mapping

from ray_ddp.config import ResolvedConfig
from ray_ddp.data import nested
from ray_ddp.data.streams.materialized import Materialized
from ray_ddp.errors import InputError
from ray_ddp.recipe import MapDataset, Recipe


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


@contextlib.contextmanager
def batches_refused(recipe: Recipe, train: MapDataset) -> Iterator[None]:
    """Names the likely cause if the block fails on a stream whose samples look like batches."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        if isinstance(error, InputError) or recipe.collate or not isinstance(train, Materialized):
            raise
        sample = train[0]
        members = sample.values() if isinstance(sample, Mapping) else sample
        shapes = (
            [getattr(each, "shape", ()) for each in members] if nested.members_of(sample) else []
        )
        rows = {shape[0] if shape else 0 for shape in shapes}
        if len(rows) != 1 or min(rows) < 2 or max(map(len, shapes)) < 2:
            raise
        raise InputError(
            f"the stream seems to yield batches of {min(rows)}, which are then batched again "
            f"({error}). Take the batching out of the stream, such as WebDataset's .batched(), and "
            "give the size as --batch-size."
        ) from error


def needing_total(recipe: Recipe, config: ResolvedConfig) -> str | None:
    """Names the schedule if it needs the run's length, and --steps does not give that."""
    if 0 < config.warmup_steps < 1:
        what, needs_total = "a warm-up that is a share of the run", True
    elif config.schedule is None and callable(recipe.schedule):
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
