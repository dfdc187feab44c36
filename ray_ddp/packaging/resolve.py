"""Finds a recipe by its built-in name, file or module."""

import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

import cloudpickle

from ray_ddp.errors import InputError, suggestion
from ray_ddp.recipe import Recipe
from ray_ddp.recipes import BUILT_IN


def split_spec(spec: str) -> tuple[str, str]:
    """`where[:attribute]` as its two parts."""
    where, colon, attribute = spec.rpartition(":")
    return (where, attribute) if colon and attribute.isidentifier() else (spec, "recipe")


def is_file_spec(where: str) -> bool:
    return where.endswith(".py") or os.sep in where


def find_recipe(spec: str) -> tuple[Recipe, ModuleType]:
    where, attribute = split_spec(spec)
    module = _import_file(where) if is_file_spec(where) else _import_module(where)
    recipe = getattr(module, attribute, None)
    if isinstance(recipe, Recipe):
        return recipe, module
    others = [name for name, value in vars(module).items() if isinstance(value, Recipe)]
    fix = f"Pass --recipe {where}:{others[0]}." if others else "Add `recipe = Recipe(...)` to it."
    hint = "" if others or is_file_spec(where) else suggestion(where, BUILT_IN)
    raise InputError(f"{where} has no Recipe named {attribute!r}.{hint or ' ' + fix}")


def _import_module(name: str) -> ModuleType:
    if name in BUILT_IN:
        return importlib.import_module(BUILT_IN[name])
    if all(part.isidentifier() for part in name.split(".")):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the module is there, and one of its own imports is not
    raise InputError(
        f"unknown recipe {name!r}.{suggestion(name, BUILT_IN)} "
        f"Give one of {', '.join(BUILT_IN)}, a file.py or a module."
    )


def _import_file(where: str) -> ModuleType:
    path = Path(where).expanduser().absolute()
    if not (path.is_file() and path.suffix == ".py"):
        hint = suggestion(path.name, (file.name for file in path.parent.glob("*.py")))
        raise InputError(f"the recipe {path} is not a Python file that exists.{hint}")
    # A name of its own, since the file may be called train.py or random.py.
    name = "_recipe_" + hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # loader processes cannot import that name
    return module
