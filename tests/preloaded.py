"""What the fork server does once, and each process of a test would otherwise spend seconds on.

Ray and the trackers' clients are left out: they read a test's variables when they are imported.
"""

import contextlib
import importlib
import math

from ray_ddp.checkpoint import clock
from ray_ddp.packaging.literals import without_secrets
from ray_ddp.packaging.sources import read_sources
from ray_ddp.utils.imports import collector_paused
from tests.processes import ROOT

MODULES = (
    "torch._dynamo",
    "torchvision",
    "ray_ddp.launch.fit",
    "ray_ddp.launch.torchrun",
    "ray_ddp.inference.saved",
    "matplotlib.figure",
    "pytest",
    "sklearn.datasets",
    "sklearn.metrics",
    "torchmetrics",
)
clock.LEAST_SECONDS = math.inf  # or else a slow machine would add checkpoints to a test's run

with collector_paused(for_good=True):
    for name in MODULES:
        with contextlib.suppress(ImportError):  # `make gpu-check` installs nothing
            importlib.import_module(name)
    # Both keep what they have parsed, which every `fit` of a test's recipe asks for.
    for source in read_sources(ROOT, [ROOT / "tests/__init__.py"], whole_packages=True).values():
        without_secrets(source)
