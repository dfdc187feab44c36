"""Settings that save processor time in the tests' processes.

Benchmarks do without them, since they measure what a user gets.
"""

import os
import sys
from pathlib import Path

SITE = Path(__file__).parent / "site"
VARIABLES = {
    # An idle thread that spins doubles the cost of a small run, and delays the other tests.
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_THREAD_TIMEOUT": "4",
    "RAY_worker_niceness": "0",  # at Ray's 15, workers starve beside other tests
    # Finding the vector instructions builds a program for each, and loads it in a new Python.
    "TORCHINDUCTOR_VEC_ISA_OK": "0",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTHONPATH": str(SITE),
}


def save_processor_time():
    """Call before numpy is imported. Child processes inherit all of it."""
    path = filter(None, [os.environ.get("PYTHONPATH"), VARIABLES["PYTHONPATH"]])
    if sys.platform == "linux":
        # A woken thread then waits its turn, and does not spin on the lock of the one that woke it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.update(VARIABLES, PYTHONPATH=os.pathsep.join(path))
