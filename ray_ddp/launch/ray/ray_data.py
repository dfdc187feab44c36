"""What a recipe that uses Ray Data needs: a running Ray, free CPUs, and its code in the tasks."""

import contextlib
import logging
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from ray_ddp.config import Option
from ray_ddp.data.sets import Sets
from ray_ddp.data.streams.kinds import is_ray_data
from ray_ddp.data.streams.stream import Stream
from ray_ddp.errors import InputError
from ray_ddp.launch.environment import environment
from ray_ddp.launch.ray import _compat, local
from ray_ddp.launch.ray.task import IN_RANK
from ray_ddp.packaging.bundle import recipes_modules
from ray_ddp.recipe import Recipe
from ray_ddp.script.spec import Script
from ray_ddp.startup.datasets import load_sets
from ray_ddp.utils.reachable import instances_of

Value = TypeVar("Value")
NOT_RUNNING = "the recipe uses Ray while none is running. Do that inside data()."


class NeedsRay(InputError):
    """The recipe has used Ray Data while no Ray was running."""


@contextlib.contextmanager
def no_ray_started() -> Iterator[None]:
    """Raises NeedsRay where Ray Data would start a stock Ray, which asks cloud addresses.

    With RAY_ADDRESS it would only join one, and may. It imports no Ray.
    """
    try:
        with contextlib.nullcontext() if _has_address() else _auto_init_off():
            yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        homes = (frame.f_globals.get("__name__", "") for frame, _ in frames)
        ray, can_start = sys.modules.get("ray"), IN_RANK in os.environ or not _has_address()
        is_rays = can_start and any(home.startswith("ray.") for home in homes)
        if ray and not ray.is_initialized() and is_rays:
            raise NeedsRay(NOT_RUNNING) from None
        raise


def _has_address() -> bool:
    return os.environ.get("RAY_ADDRESS") not in (None, "", "local")


def with_ray_if_needed(call: Callable[[], Value], stack: contextlib.ExitStack) -> Value:
    """If the call needs Ray and none runs, makes it again with a local one, which `stack` ends."""
    with contextlib.suppress(NeedsRay), no_ray_started():
        return call()
    if IN_RANK in os.environ:  # unpickling a reference to an object or an actor does not join
        sys.modules["ray"].init(os.environ["RAY_ADDRESS"])
    else:
        stack.enter_context(local.started(verbose=False, object_store_bytes=None))
    return call()


@contextlib.contextmanager
def _auto_init_off() -> Iterator[None]:
    if sys.modules.get("ray"):
        with _compat.without_auto_init():
            yield
        return
    try:
        with environment({"RAY_ENABLE_AUTO_CONNECT": "0"}):  # which Ray reads when it is imported
            yield
    finally:
        if sys.modules.get("ray"):
            _compat.reset_auto_init()


def load_sets_for_ray(
    recipe: Recipe, data: str | None, options: Mapping[str, Option], seed: int, legacy: bool = False
) -> Sets:
    """Is `load_sets`, and has Ray Data send the recipe's code along with its tasks."""
    if names_ray_data(recipe):  # data() itself may run some
        _prepare()
    sets = load_sets(recipe, data, options, seed, legacy)
    if any(isinstance(each, Stream) and is_ray_data(each.source) for each in sets.parts.values()):
        _prepare()
        # A Dataset may be made without Ray, and reading it would then start a stock one.
        if not (sys.modules["ray"].is_initialized() or _has_address()):
            raise NeedsRay(NOT_RUNNING)
    return sets


def _prepare() -> None:
    import ray.cloudpickle
    import ray.data

    for module in recipes_modules():
        if sys.modules.get(module.__name__) is module:
            ray.cloudpickle.register_pickle_by_value(module)
    if IN_RANK in os.environ or (ray.is_initialized() and not _compat.is_driver()):
        # A worker's lines go to the terminal.
        ray.data.DataContext.get_current().enable_progress_bars = False
        for handler in logging.getLogger("ray.data").handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.setLevel(logging.WARNING)


def names_ray_data(recipe: Recipe | Script) -> bool:
    """Tells, without calling it, whether `data` or a function of the user's in it uses Ray Data."""
    if isinstance(recipe, Script):
        return False
    for function in instances_of((types.FunctionType,), recipe.data):
        names = set(function.__code__.co_names)
        modules = (getattr(function.__globals__.get(name), "__name__", "") for name in names)
        homes = {*names, *map(str, modules), str(function.__module__)}
        if {"ray", "data"} <= names or any(f"{each}.".startswith("ray.data.") for each in homes):
            return True
    return False


def require_room(workers: int, reserved: float) -> None:
    """Raises InputError if workers with that many CPUs each leave none for Ray Data's tasks."""
    import ray

    from ray_ddp.launch.ray import cluster

    total = ray.cluster_resources().get("CPU", 0)
    if total - workers * reserved < 1 - 1e-6 and not cluster.has_autoscaler():
        most = int(100 * (total - 1) / workers) / 100
        fix = f"Pass --cpus-per-worker {most:g} or less" if most > 0 else "Use more CPUs"
        raise InputError(
            f"the workers hold {workers * reserved:g} of Ray's {total:g} CPUs, and Ray Data needs "
            f"one that is free. {fix}."
        )
