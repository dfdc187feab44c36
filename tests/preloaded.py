"""What the fork server does once, and each process of a test would otherwise spend seconds on.

Ray and the trackers' clients are left out: they read a test's variables when they are imported.
"""

import contextlib
import importlib
import sys

from ray_ddp.imports import collector_paused
from ray_ddp.packaging.bundle import bundle_spec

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

with collector_paused(for_good=True):
    for name in MODULES:
        with contextlib.suppress(ImportError):  # `make gpu-check` installs nothing
            importlib.import_module(name)
    bundle_spec("tests:recipe", sys.modules["tests"])  # which keeps what each test file imports
