"""Runs first in every Python that a test starts. See tests/thrift.py."""

import gc

gc.set_threshold(100_000)  # with the usual 700, collecting takes a fifth of a Ray launch
