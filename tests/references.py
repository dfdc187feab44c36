"""Unbroken runs of `troubled`, to compare with. Each is trained once in a test process."""

import contextlib
import functools
from pathlib import Path
from tempfile import mkdtemp

from tests import troubled
from tests.processes import run_ranks


@functools.cache
def unbroken_run(workers, *flags):
    """Returns the run's folder, which no test may change."""
    with contextlib.chdir(folder := Path(mkdtemp(dir=Path.home()))):  # the suite removes its home
        run_ranks(workers, *troubled.flags("whole", *flags))
    return folder / "runs/whole"
