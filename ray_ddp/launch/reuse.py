"""Decides whether a survivor's process may serve another attempt, beside ranks that are new.

It may if nothing is left of the recipe, which is then loaded anew. The garbage collector shows
that: a patched library, a global hook or a thread keeps the recipe's code alive.
"""

import contextlib
import gc
import sys
import types

import cloudpickle
from torch import nn

from ray_ddp.engine.tracking import rewind
from ray_ddp.packaging.bundle import recipes_modules
from ray_ddp.packaging.resolve import split_spec
from ray_ddp.utils.reachable import is_users_file


def forget_recipe(spec: str) -> bool:
    """Drops the recipe's modules and what we hold of it. Tells whether all of it is then gone."""
    rewind.forget()
    _clear_own_caches()
    _drop_modules()
    gc.collect()
    is_installed = split_spec(spec)[0] in sys.modules  # and so would not run again
    return not (is_installed or any(map(_is_recipes, gc.get_objects())))


def _drop_modules() -> None:
    for module in recipes_modules():
        with contextlib.suppress(ValueError):  # if it is not registered
            cloudpickle.unregister_pickle_by_value(module)
        sys.modules.pop(module.__name__, None)


def _clear_own_caches() -> None:
    """The bounded ones are those that go by the user's classes and code."""
    own = [module for name, module in list(sys.modules.items()) if name.startswith("ray_ddp.")]
    for each in (value for module in own for value in vars(module).values()):
        if hasattr(type(each), "cache_clear") and each.cache_info().maxsize:
            each.cache_clear()


def _is_recipes(value: object) -> bool:
    if type(value) is not types.FunctionType:
        return issubclass(type(value), nn.Parameter)
    if (file := value.__code__.co_filename).startswith("<"):  # typed in, or made by a library
        return value.__globals__.get("__name__") == "__main__"
    return is_users_file(file)
