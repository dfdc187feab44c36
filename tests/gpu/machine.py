"""The GPUs that these tests use: real ones under `make gpu-check`, and else the stand-in."""

import os
import warnings

import pytest
import torch

from tests import processes

IS_REAL = os.environ.get("TEST_GPU") == "cuda"
VISIBLE = (os.environ.get("CUDA_VISIBLE_DEVICES") or "0,1,2,3").split(",")
COUNT = torch.cuda.device_count() if IS_REAL else len(VISIBLE)
TYPE = "cuda" if IS_REAL else "standin"
# NCCL lets ranks share a GPU if it takes them for different hosts. They then talk over sockets.
AS_HOSTS = {"NCCL_NET": "Socket", "NCCL_P2P_DISABLE": 1, "NCCL_SHM_DISABLE": 1, "TEST_AS_HOSTS": 1}

stand_in_only = pytest.mark.skipif(IS_REAL, reason="needs the stand-in")
real_only = pytest.mark.skipif(not IS_REAL, reason="needs a real GPU")


def plug_in():
    """Call in a process of the test's own. Returns the stand-in, if that is what it gets."""
    if IS_REAL:
        return None
    from tests.gpu import stand_in

    gpu = stand_in.install()
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpu.gpus = len(visible.split(","))
    return gpu


def _with_gpus(target, *arguments):
    if "TEST_AS_HOSTS" in os.environ:
        os.environ["NCCL_HOSTID"] = f"host-of-rank-{os.environ['RANK']}"
    plug_in()
    target(*arguments) if callable(target) else processes.run_as_main(target, *arguments)


def start(target, *arguments, **variables):
    return processes.Process(_with_gpus, target, *arguments, **variables)


def start_ranks(count, target, *arguments, **variables):
    """Ranks that outnumber the machine's GPUs share them, also under NCCL."""
    variables = (AS_HOSTS if count > COUNT else {}) | variables
    return processes.start_ranks(count, target, *arguments, target=_with_gpus, **variables)


def run_ranks(count, target, *arguments, expected=0, **variables):
    ranks = start_ranks(count, target, *arguments, **variables)
    return "".join(rank.wait(expected) for rank in ranks)


def one_gpu():
    """The variables that leave a process only the first."""
    return {"CUDA_VISIBLE_DEVICES": VISIBLE[0]}


def on_wait(note):
    """From now on calls `note(where)` whenever the host waits for the GPU."""
    if gpu := plug_in():
        gpu.on_wait = note
        return
    show = warnings.showwarning

    def showwarning(message, category, filename, line, *rest):
        if "synchronizing CUDA operation" in str(message):
            note(f"{filename}:{line}")
        else:
            show(message, category, filename, line, *rest)

    warnings.filterwarnings("always", ".*synchronizing CUDA operation")
    warnings.showwarning = showwarning
    torch.cuda.set_sync_debug_mode("warn")
