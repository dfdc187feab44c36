"""A Ray cluster for this machine alone: on loopback, quick to start, and silent to the network."""

import contextlib
import os
import re
import secrets
import threading
from collections.abc import Iterator

from ray_ddp.errors import InputError
from ray_ddp.launch.environment import environment
from ray_ddp.launch.machine import usable_cores
from ray_ddp.launch.ray import _compat
from ray_ddp.launch.ray.reaper import kill_sessions, reaping
from ray_ddp.launch.ray.scheduling import starting_in_batch_policy
from ray_ddp.launch.ray.session_folder import private_temporary_folder

OBJECT_STORE_BYTES = 200 << 20  # only the recipe goes through it, and more would spill to disk
CLEAN_UP_SECONDS = 2.0
# What Ray and the launcher set for each worker.
WORKERS_OWN = re.compile(r"RAY_.*|.*_VISIBLE_DEVICES|(LOCAL_)?(RANK|WORLD_SIZE)")
_started_with: dict[str, str] | None = None  # the environment of the running cluster


def is_running() -> bool:
    return _started_with is not None


def variables_changed_since_start() -> dict[str, str | None]:
    """Returns what a running cluster's workers would not inherit. None stands for unset."""
    changed = _started_with.items() ^ os.environ.items() if _started_with else set()
    return {name: os.environ.get(name) for name, _ in changed if not WORKERS_OWN.fullmatch(name)}


@contextlib.contextmanager
def local_cluster(verbose: bool = False) -> Iterator[None]:
    """Starts Ray, and ends all of its processes afterwards. `fit` uses it if called inside.

    Args:
        verbose: Whether to show what Ray's processes print.

    Raises:
        InputError: If Ray is unsupported, or is already running in this process.
    """
    with started(verbose, OBJECT_STORE_BYTES):
        yield


@contextlib.contextmanager
def started(verbose: bool, object_store_bytes: int | None) -> Iterator[None]:
    """Is `local_cluster` with an object store of that size, or of Ray's default."""
    global _started_with
    with environment(_variables()), contextlib.ExitStack() as stack:
        _compat.check_supported()
        import ray

        if ray.is_initialized():
            raise InputError("Ray is already running in this process; call fit without this.")
        stack.enter_context(_closed_to_others())
        stack.enter_context(_compat.loopback_only())
        until_shut_down = stack.enter_context(contextlib.ExitStack())
        stack.callback(_shut_down)
        with starting_in_batch_policy():
            _compat.start_trimmed_ray(usable_cores(), object_store_bytes, verbose)
        until_shut_down.enter_context(reaping(_sessions()))
        stack.enter_context(_cleaning_up())
        _started_with = dict(os.environ)
        yield


def dead_daemon() -> str | None:
    """Returns the kind of a process that has ended, and without which Ray cannot work."""
    daemons = _compat.daemons()
    essential = (kind for kind in ("gcs_server", "raylet") if kind in daemons)
    return next((kind for kind in essential if daemons[kind].poll() is not None), None)


def _variables() -> dict[str, str]:
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, and no lookup of a public route
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # There is no API server. Ray Train's cleaner would look for one for 12 s, and might find
        # that of another cluster, where the run's controller is unknown and so counts as dead.
        "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:0",
        "RAY_TRAIN_METRICS_ENABLED": "0",
    }


@contextlib.contextmanager
def _closed_to_others() -> Iterator[None]:
    """Has a Ray that starts in the block demand a token, and keep its files in a private folder.

    With the token in a variable, Ray neither reads nor writes the user's token file.
    """
    variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        "RAY_TMPDIR": private_temporary_folder(),
    }
    try:
        with environment(variables):
            _compat.reload_authentication()
            yield
    finally:
        _compat.reload_authentication()


@contextlib.contextmanager
def _cleaning_up() -> Iterator[None]:
    """Stands in for that cleaner, so that a killed Tune trial gives its resources back."""
    ended = threading.Event()

    def clean_up() -> None:
        while not ended.wait(CLEAN_UP_SECONDS) and not dead_daemon():
            _compat.release_orphaned_resources()

    cleaner = threading.Thread(target=clean_up, name="ray-cleaner", daemon=True)
    cleaner.start()
    try:
        yield
    finally:
        ended.set()
        cleaner.join(CLEAN_UP_SECONDS)


def _sessions() -> set[int]:
    return {daemon.pid for daemon in _compat.daemons().values()}


def _shut_down() -> None:
    """ray.shutdown() leaves the raylet's children to notice by themselves, which takes a while."""
    import ray

    global _started_with
    _started_with, sessions = None, _sessions()
    try:
        ray.shutdown()
    finally:
        kill_sessions(sessions)
