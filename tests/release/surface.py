"""Describes the public surface. With release 8e2e648 it wrote tests/fixtures/surface-1.json."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys

import ray_ddp

COMMANDS = ("train", "evaluate", "predict", "export", "bench")


def parameters(function):
    """Each as [name, kind, default]."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def describe(value):
    found = {"module": value.__module__}
    if not inspect.isclass(value):
        return found | {"parameters": parameters(value), "bases": [], "members": {}}
    members = {}
    for owner in (base for base in value.__mro__ if base.__module__.startswith("ray_ddp")):
        for name in (name for name in vars(owner) if not name.startswith("_")):
            member = getattr(value, name)
            members[name] = parameters(member) if inspect.isroutine(member) else []
    if dataclasses.is_dataclass(value):
        members |= {f.name: [] for f in dataclasses.fields(value) if not f.name.startswith("_")}
    takes = parameters(value) if inspect.isfunction(value.__init__) else []
    bases = [base.__name__ for base in value.__mro__]
    return found | {"parameters": takes, "bases": bases, "members": members}


def names():
    from ray_ddp.inference.saved import SavedRun  # what load_run returns

    public = {name: getattr(ray_ddp, name) for name in ray_ddp.__all__} | {"SavedRun": SavedRun}
    return {name: describe(value) for name, value in public.items()}


def flags(command):
    shown = subprocess.check_output([sys.executable, "-m", f"ray_ddp.{command}", "-h"], text=True)
    return sorted(set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", shown)))


def settings():
    from ray_ddp.config import SETTINGS

    return {name: setting.default for name, setting in SETTINGS.items()}


if __name__ == "__main__":
    commands = {command: flags(command) for command in COMMANDS}
    print(json.dumps({"names": names(), "flags": commands, "settings": settings()}))
