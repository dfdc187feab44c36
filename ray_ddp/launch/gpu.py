"""Gives a rank its GPU, and shows before step 1 that the GPU and the links between GPUs work.

A failure here is an InputError, since a restart would meet the same machine. Only an elastic run
that has trained goes on, without that machine.
"""

import contextlib
import faulthandler
import os
import re
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from ray_ddp.data.seeding import preserved_generators
from ray_ddp.errors import GpuFailure, InputError
from ray_ddp.launch.control.client import CoordinatorClient, report_of
from ray_ddp.launch.control.detector import SUSPICION_SECONDS
from ray_ddp.launch.environment import environment, environment_defaults
from ray_ddp.utils.device import accelerator

CHECK_SECONDS, SECONDS_PER_RANK = 60.0, 0.25
BACKSTOP_SECONDS = 20.0
CHECKED_VALUES = 1 << 20
LEAST_SHARED_BYTES = 1 << 30
SEE_MORE = "Run again with NCCL_DEBUG=INFO and --verbose to see NCCL's own log."
DRIVER = "the driver. Update it, or install a torch that is built for it and for this GPU"
SHARED = (
    "too little shared memory. Give the container more /dev/shm (docker run --shm-size 8g), or "
    "set NCCL_SHM_DISABLE=1"
)
PEER = "peer-to-peer between the GPUs, as under IOMMU or ACS. Set NCCL_P2P_DISABLE=1"
INTERFACE = (
    "the network interface. Set NCCL_SOCKET_IFNAME to one on which the hosts reach each other, "
    "allow TCP on all ports, and try NCCL_IB_DISABLE=1"
)
CAUSES = (  # by what the error says; the first that fits
    (r"duplicate gpu|same gpu", "two ranks on one GPU. Give each its own, or use --backend gloo"),
    (r"out of memory", "a GPU whose memory is taken. Look for other processes with nvidia-smi"),
    (r"busy or unavailable", "another process that holds the GPU. Look with nvidia-smi"),
    (r"/dev/shm|shared memory", SHARED),
    (r"driver|kernel image|nvml|system not yet initialized", DRIVER),
    (r"p2p|peer access|peer-to-peer|cuda ?ipc", PEER),
    (r"socket|interface|connect|network|ibv_|net/ib|no route", INTERFACE),
)


def require_gpus(needed: int) -> None:
    """Raises InputError unless this process sees that many. It starts none of them."""
    if accelerator().build() is None:
        raise InputError(
            f"--use-gpu needs a torch that is built for CUDA, and {torch.__version__} is not. "
            "Install one that is, or drop --use-gpu."
        )
    if (found := accelerator().count()) < needed:
        fix = f"Use --num-workers {found}, or drop" if found else "Check nvidia-smi, or drop"
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hidden = "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible!r}"
        raise InputError(
            f"--use-gpu needs one GPU a worker, {needed} in all, and this machine has {found}"
            f"{hidden}. {fix} --use-gpu."
        )


@contextlib.contextmanager
def started_gpu(find: Callable[[], torch.device]) -> Iterator[torch.device]:
    """Makes it the default for the block. Raises GpuFailure if it cannot run a kernel."""
    try:
        before = accelerator().select(device := find())
        accelerator().reset_peak_memory(device)
        total = torch.arange(100, device=device).sum().item()
        failure = None if total == 4950 else f"the sum of 0 to 99 came out as {total}."
    except (RuntimeError, AssertionError, ValueError) as error:  # the last two without CUDA
        failure = str(error).strip()
    if failure:
        raise GpuFailure(_kernel_failure(failure))
    try:
        with preserved_generators():
            yield device
    finally:
        with contextlib.suppress(RuntimeError):  # a GPU that has failed must not hide why
            accelerator().select(before)


@contextlib.contextmanager
def claimed_gpu(
    client: CoordinatorClient, find: Callable[[], torch.device]
) -> Iterator[torch.device]:
    """Is `started_gpu` for a rank, whose launch also ends if the GPU does not answer."""
    with contextlib.ExitStack() as stack:
        silent = f"it gave no answer in {CHECK_SECONDS:.0f} s."
        with _deadline(client, CHECK_SECONDS, lambda: GpuFailure(_kernel_failure(silent))):
            device = stack.enter_context(started_gpu(find))
        yield device


@contextlib.contextmanager
def nccl_variables() -> Iterator[None]:
    """Sets what NCCL and torch read when a group is made and first used."""
    defaults = {
        # Every algorithm connects in `check_link`, and not when a step first needs it.
        "NCCL_RUNTIME_CONNECT": "0",
        # torch's watchdog would abort the process before it reports the recipe's CUDA error.
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
        # After an error it sleeps for four times this, and no rank could leave the group meanwhile.
        # A user of NCCL's flight recorder must raise it.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "20",
    }
    # With torchrun's 1, the watchdog would release unfinished sums at any time. With 3 it would end
    # a survivor as it saves. With 0 they stay unfinished, and the coordinator ends the attempt.
    with environment_defaults(defaults), environment({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}):
        yield


def check_link(client: CoordinatorClient, device: torch.device, one_host: bool) -> None:
    """Sums a tensor over all ranks' GPUs, and checks every value. Every rank must call it.

    It also makes NCCL take its memory before the model and the data do.
    """
    size, seconds = dist.get_world_size(), CHECK_SECONDS + SECONDS_PER_RANK * dist.get_world_size()
    client.barrier("link")  # so that no rank's time runs while another still loads
    silent = f"it gave no answer in {seconds:.0f} s."
    with _deadline(client, seconds, lambda: InputError(_link_failure(silent, one_host))):
        try:
            pattern = torch.arange(CHECKED_VALUES, dtype=torch.int32, device=device) % 127 + 1
            values = pattern * (client.rank + 1)
            dist.all_reduce(values)
            wrong = int((values != pattern * (size * (size + 1) // 2)).sum())
            failure = f"{wrong:,} of {CHECKED_VALUES:,} sums came out wrong." if wrong else None
        except RuntimeError as error:
            failure = str(error).strip()
    if failure:
        if _cause_in(failure) in (INTERFACE, None):
            # Another rank's death or error looks the same from here, and must be heard first.
            time.sleep(2 * SUSPICION_SECONDS)
        raise InputError(_link_failure(failure, one_host))
    client.barrier("linked")


@contextlib.contextmanager
def _deadline(
    client: CoordinatorClient, seconds: float, error: Callable[[], InputError]
) -> Iterator[None]:
    """A call into the driver cannot be interrupted. The report has the client end the process.

    One that holds the GIL stops the timer too, and faulthandler then ends it with a stack trace.
    """
    timer = threading.Timer(seconds, lambda: client.send_report(report_of(error())))
    timer.daemon = True
    timer.start()
    faulthandler.dump_traceback_later(seconds + BACKSTOP_SECONDS, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        timer.cancel()


def _kernel_failure(text: str) -> str:
    build = accelerator().build() or f"torch {torch.__version__} is not built for CUDA"
    return (
        f"a GPU on host {socket.gethostname()} cannot run a kernel: {text}\n"
        f"The likely cause is {_cause_in(text) or DRIVER}. {build}."
    )


def _link_failure(text: str, one_host: bool) -> str:
    cause = _cause_in(text)
    if cause is None and _shared_bytes() < LEAST_SHARED_BYTES:
        cause = SHARED
    if cause is None:
        cause = PEER if one_host else f"{INTERFACE}. Failing that, it is {PEER}"
    return (
        f"a trial sum over the GPUs failed on host {socket.gethostname()}: {text}\n"
        f"The likely cause is {cause}. {SEE_MORE} --backend gloo does without NCCL, and is slower."
    )


def _cause_in(text: str) -> str | None:
    """Goes by NCCL's own last words first. torch's line on any system error names a socket."""
    text = re.sub("ncclSystemError: .*", "", text)
    parts = text.rpartition("Last error:")[2], text
    fits = (cause for part in parts for words, cause in CAUSES if re.search(words, part, re.I))
    return next(fits, None)


def _shared_bytes() -> float:
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
