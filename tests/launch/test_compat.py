"""Which Rays are taken, and that one file holds all that is private to Ray."""

import ast
import os

import pytest

from ray_ddp.cli.main import run
from ray_ddp.launch.ray import _compat
from ray_ddp.train import main
from tests.processes import ROOT, Process

pytestmark = pytest.mark.ray
SOURCES = sorted((ROOT / "ray_ddp").rglob("*.py"))


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_only_compat_touches_private_names():
    for path in (path for path in SOURCES if path.name != "_compat.py"):
        rays = [name for name in imported_names(path) if name.split(".")[0] == "ray"]
        assert [name for name in rays if "._" in name or ".v2" in name] == [], path
        for node in ast.walk(ast.parse(path.read_text())) if rays else ():
            if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]:
                assert ast.unparse(node.value) in ("self", "os"), f"{path}:{node.lineno}"
    assert not any(name.startswith("unittest") for p in SOURCES for name in imported_names(p))


def test_the_ray_under_test_is_the_one_asked_for():
    import ray

    version = tuple(map(int, ray.__version__.split(".")[:2]))
    assert version == (_compat.OLDEST if "OLDEST_RAY" in os.environ else _compat.NEWEST_TESTED)


def train_after(statement):
    import ray

    exec(statement, {"ray": ray, "os": os})
    run(lambda _: main([]))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("ray.__version__ = '2.54.1'", "Ray 2.54.1 is not supported"),
        ("ray.__version__ = '3.0.0.dev0'", "--launcher torchrun"),
        ("import sys; sys.modules['ray'] = None", "Ray is not installed"),
        ("del ray._private.node.Node.start_api_server", "has no ray._private.node.Node.start_api"),
        ("import ray.util.client as c; c.ray.is_connected = lambda: True", "Ray Client"),
        ("os.environ['RAY_TRAIN_V2_ENABLED'] = '0'", "Unset RAY_TRAIN_V2_ENABLED"),
    ],
)
def test_an_unsupported_ray_gets_one_line(statement, message):
    (line,) = Process(train_after, statement).wait(2).removeprefix("Starting Ray\n").splitlines()
    assert message in line


def join_with_another_version(address):
    import ray

    ray.__version__ = "2.58.0"
    run(lambda _: main(["--address", address]))


def test_a_cluster_of_another_version_is_named_with_both_versions(ray_address):
    import ray

    (line,) = Process(join_with_another_version, ray_address).wait(2).splitlines()
    assert ray.__version__ in line
    assert "2.58.0" in line
