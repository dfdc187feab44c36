"""The fork server hides an ImportError, and each process would then import for seconds."""

import sys

from tests.processes import Process


def has_preloaded():
    assert {"tests.preloaded", "torch._dynamo"} <= set(sys.modules)


def test_processes_start_with_the_libraries_imported():
    Process(has_preloaded).wait()
