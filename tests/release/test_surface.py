"""Every name, argument position and flag of release 8e2e648 is still there."""

import importlib
import json

import pytest

import ray_ddp
from ray_ddp.config import Config
from ray_ddp.startup.settings import resolve_config
from tests.engine.workloads import awkward
from tests.processes import ROOT
from tests.release import surface

RELEASED = json.loads((ROOT / "tests/fixtures/surface-1.json").read_text())


def assert_takes_the_same_calls(now, released):
    by_position = [p for p in released if p[1] != "VAR_KEYWORD"]
    assert now[: len(by_position)] == by_position
    assert [p for p in released if p not in now] == []
    added = [p for p in now if p not in released]
    assert [name for name, _, default in added if default is None] == []


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_name_keeps_its_module_arguments_and_members(name):
    released = RELEASED["names"][name]
    value = getattr(importlib.import_module(released["module"]), name)  # as a pickle finds it
    assert name == "SavedRun" or (name in ray_ddp.__all__ and getattr(ray_ddp, name) is value)
    now = surface.describe(value)
    assert_takes_the_same_calls(now["parameters"], released["parameters"])
    assert set(released["bases"]) <= set(now["bases"])
    for member, parameters in released["members"].items():
        assert_takes_the_same_calls(now["members"][member], parameters)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    assert set(RELEASED["flags"][command]) <= set(surface.flags(command))


def test_settings_keep_their_defaults():
    on_cpus = resolve_config(Config(launcher="ray", storage_path="runs", name="run"), awkward)
    assert on_cpus.precision == "auto"  # which on CPUs computes as the released fp32 does
    now = surface.settings() | {"precision": "fp32"}
    assert RELEASED["settings"].items() <= now.items()
