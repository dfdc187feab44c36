"""Real processes for tests, forked from a server that has already imported torch."""

import contextlib
import multiprocessing.forkserver
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
PATIENCE = 240  # seconds; only a bound, so that a hang fails instead of blocking the suite

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "tests.preloaded"])
_started = []


def start_server():
    """Returns at once, and the server imports meanwhile. It finds `tests` only from ROOT."""
    with contextlib.chdir(ROOT):
        multiprocessing.forkserver.ensure_running()


class Process:
    """`python -m module arguments`, or `python file.py arguments`, or function(*arguments)."""

    def __init__(self, target, *arguments, **variables):
        descriptor, self._log = tempfile.mkstemp(".log")
        os.close(descriptor)
        environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        job = (target, arguments, environment, os.getcwd(), self._log)
        self._process = _context.Process(target=_run, args=job)
        start_server()
        self._process.start()
        self.pid = self._process.pid
        _started.append(self)

    @property
    def output(self):
        return Path(self._log).read_text()

    @property
    def running(self):
        return self._process.is_alive()

    def wait(self, expected=0):
        self._process.join(PATIENCE)
        assert self._process.exitcode == expected, f"exit {self._process.exitcode}:\n{self.output}"
        return self.output

    def wait_for(self, condition):
        check = (lambda: condition in self.output) if isinstance(condition, str) else condition
        wait_for(lambda: check() or not self.running)
        assert check(), self.output

    def signal_group(self, number):
        with contextlib.suppress(ProcessLookupError):  # `wait` checks how it ended
            os.killpg(self.pid, number)

    def kill(self):
        if self.running:
            map_tree(psutil.Process.kill, self.pid)
        self._process.join()


def _run(target, arguments, environment, folder, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if callable(target):
        target(*arguments)
    else:
        run_as_main(target, *arguments)


def run_as_main(target, *arguments):
    """Runs a module or a file in this process, as `python` would."""
    sys.argv = [str(target), *map(str, arguments)]
    if str(target).endswith(".py"):
        sys.path.insert(0, str(Path(target).parent))
        runpy.run_path(str(target), run_name="__main__")
    else:
        runpy.run_module(target, run_name="__main__", alter_sys=True)


def kill_all():
    while _started:
        process = _started.pop()
        process.kill()
        os.unlink(process._log)


def train(*arguments, **variables):
    return Process("ray_ddp.train", *arguments, **variables)


def start_ranks(count, *arguments, target="ray_ddp.train", **variables):
    """Ranks as a user starts them by hand."""
    shared = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [Process(target, *arguments, RANK=rank, **shared, **variables) for rank in range(count)]


def run_ranks(count, *arguments, expected=0, **more):
    return "".join(rank.wait(expected) for rank in start_ranks(count, *arguments, **more))


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


def map_tree(function, pid):
    """{process: function(process)} for a process and its descendants. Any may end meanwhile."""
    results = {}
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                results[process] = function(process)
    return results


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    """For a minute the kernel gives it to no other test, since a connection to it lingers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(address := listener.getsockname()):
            listener.accept()[0].close()
        return address[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
