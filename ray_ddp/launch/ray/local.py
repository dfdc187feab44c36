"""A Ray cluster for this machine alone: on loopback, quick to start, and silent to the network."""

import contextlib
import functools
import os
import secrets
import subprocess
from collections.abc import Iterator
from unittest import mock

import psutil

from ray_ddp.errors import InputError
from ray_ddp.launch.machine import usable_cores

OBJECT_STORE_BYTES = 200 << 20  # only the recipe goes through it, and more would spill to disk
_running = False


def is_running() -> bool:
    return _running


@contextlib.contextmanager
def local_cluster(verbose: bool = False) -> Iterator[None]:
    """Starts Ray, and ends all of its processes afterwards. `fit` uses it if called inside."""
    global _running
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, and no lookup of a public route
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    }
    with environment(variables):
        import ray
        from ray._private import node, ray_constants, services, utils

        if ray.is_initialized():
            raise InputError("Ray is already running in this process; call fit without this.")
        unneeded = ["start_api_server", "start_monitor"] + ["start_log_monitor"] * (not verbose)
        with contextlib.ExitStack() as stack:
            # In case ray was imported before the variables were set.
            stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            stack.callback(_shut_down)
            with contextlib.ExitStack() as starting:
                for target, name, value in [
                    # The API server is what asks cloud metadata addresses, whatever the settings.
                    *((node.Node, name, lambda *_, **__: None) for name in unneeded),
                    # Sessions of their own, so a signal to our group leaves them time to save.
                    (services, "ConsolePopen", _popen_in_new_session),
                    # The node's agent then starts without its metrics and HTTP modules.
                    (utils, "get_dashboard_dependency_error", ImportError),
                    (utils, "set_sigterm_handler", lambda handler: None),
                    (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
                ]:
                    starting.enter_context(mock.patch.object(target, name, value))
                _forget_token()
                ray.init(
                    "local",
                    num_cpus=usable_cores(),
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=verbose,
                    _system_config={"enable_metrics_collection": False},
                )
            stack.callback(_reaper().communicate, b"dismissed\n")
            _running = True
            yield


_popen_in_new_session = functools.partial(subprocess.Popen, start_new_session=True)


@contextlib.contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def _reaper() -> subprocess.Popen:
    """Kills Ray's process groups once its input closes, as it does when this process is killed.

    Ray's agents would otherwise stay for a minute, trying to report that the raylet has died.
    """
    groups = [f"-{daemon.pid}" for daemon in _daemons().values()]
    command = ["sh", "-c", 'read -r line || kill -s KILL -- "$@"', "reaper", *groups]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )


def _forget_token() -> None:
    from ray._raylet import AuthenticationTokenLoader

    AuthenticationTokenLoader.instance().reset_cache()


def _daemons() -> dict[str, subprocess.Popen]:
    from ray._private import worker

    started = worker._global_node.all_processes if worker._global_node else {}
    return {kind: each[0].process for kind, each in started.items()}


def dead_daemon() -> str | None:
    essential = ("gcs_server", "raylet")
    ended = (kind for kind, p in _daemons().items() if kind in essential and p.poll() is not None)
    return next(ended, None)


def _shut_down() -> None:
    """ray.shutdown() leaves the raylet's children to notice by themselves, which takes a while."""
    import ray

    global _running
    _running = False
    sessions, descendants = {daemon.pid for daemon in _daemons().values()}, []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if process.pid not in sessions and os.getsid(process.pid) in sessions:
                descendants.append(process)
    try:
        ray.shutdown()
    finally:
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        _forget_token()
