"""`ray_ddp.start`, which in a script that the user has started also makes the launch."""

import atexit
import contextlib
import os
import sys
import threading
import traceback
from pathlib import Path
from types import FrameType, TracebackType
from typing import NoReturn

import torch
import torch.distributed as dist

from ray_ddp.cli.main import program, run
from ray_ddp.config import Config
from ray_ddp.errors import InputError
from ray_ddp.launch.fit import launch
from ray_ddp.launch.signals import Signals
from ray_ddp.launch.spec import LaunchRequest
from ray_ddp.script import frames
from ray_ddp.script.registry import WITHOUT_DDP
from ray_ddp.script.run import ScriptRun
from ray_ddp.script.session import sessions
from ray_ddp.script.spec import Script
from ray_ddp.utils.device import accelerator, is_gpu
from ray_ddp.utils.patching import patched

_launches: list["_OwnLaunch"] = []


def start(**named: object) -> ScriptRun:
    """Begins a run with your own loop, or goes on with it. Call it just before the loop.

    Args:
        named: The modules, optimizers, schedulers and anything else with a `state_dict`. They are
            saved under these names, and restored now. The one named `model` becomes model.pt.

    Raises:
        InputError: If an object cannot be saved, or the run folder holds a different run.
    """
    caller = sys._getframe(1)
    while _launches:  # a script that the user has started may have one run after another
        if sessions and sessions[-1].run is None and _launches[-1].is_starting:
            break
        _launches.pop().end()
    if not sessions:
        _launches.append(_OwnLaunch(_own_script(caller), _uses_gpu(named)))
    own = _launches[-1] if _launches else None
    if own:
        own.is_starting = True
    try:
        return sessions[-1].start(named, frames.package_of(caller))
    finally:
        if own:
            own.is_starting = False


class _OwnLaunch:
    """Runs the launch on a thread, since the script holds this one, and ends it with the script."""

    def __init__(self, file: Path, use_gpu: bool) -> None:
        is_rank = Config().chosen_launcher == "torchrun"
        launcher = "torchrun" if is_rank else "inline"
        config = Config(script=str(file), launcher=launcher, use_gpu=use_gpu)
        flags = ["--launcher", "inline"] * (not is_rank) + ["--use-gpu"] * use_gpu
        own = ["--", *sys.argv[1:]] if sys.argv[1:] else []
        command = [
            *program(),
            "-m",
            "ray_ddp.train",
            "--script",
            os.path.relpath(file),
            *flags,
            *own,
        ]
        script = Script(file, tuple(sys.argv[1:]), self._wait_for_script)
        self._is_ready, self._has_ended = threading.Event(), threading.Event()
        self._error: BaseException | None = None
        self._signals, self._cleanup, self._exit_code = Signals(), contextlib.ExitStack(), 0
        self.is_starting = False

        def work() -> None:
            try:
                run(lambda _: launch(LaunchRequest(config, script, command), self._signals))
            except SystemExit as ending:
                self._exit_code = int(ending.code or 0)
            finally:
                self._is_ready.set()

        self._thread = threading.Thread(target=work, name="launch", daemon=True)
        self._thread.start()
        self._is_ready.wait()
        if not sessions:
            raise SystemExit(self._exit_code)
        if use_gpu:  # these two hold for one thread
            accelerator().select(sessions[-1].launch.world.device)
        torch.set_num_threads(self._threads)
        self._signals.install()
        self._cleanup.callback(self._signals.__exit__)
        self._cleanup.enter_context(patched(sys, "excepthook", self._note_error))
        self._cleanup.enter_context(patched(sys, "exit", self._exit))
        atexit.register(self._end_process)

    def end(self) -> None:
        """Returns once the run is written."""
        atexit.unregister(self._end_process)
        self._has_ended.set()
        self._thread.join()
        self._cleanup.close()

    def _wait_for_script(self) -> None:
        self._threads = torch.get_num_threads()
        self._is_ready.set()
        self._has_ended.wait()
        if self._error:
            raise self._error

    def _note_error(
        self, _kind: type[BaseException], error: BaseException, _traceback: TracebackType | None
    ) -> None:
        self._error = error

    def _exit(self, status: object = None) -> NoReturn:
        """Is `sys.exit`, of which no hook tells."""
        if threading.current_thread() is threading.main_thread():
            self._error = SystemExit(status)
        raise SystemExit(status)

    def _end_process(self) -> None:
        self.end()
        if self._exit_code:  # which nothing else can set by now
            os._exit(self._exit_code)


def _own_script(caller: FrameType) -> Path:
    if any(f.f_code.co_filename.startswith(frames.OURS) for f, _ in traceback.walk_stack(caller)):
        raise InputError(
            "ray_ddp.start is for your own loop, and a recipe has called it. Give the file as "
            "--script, or to fit as script=."
        )
    if dist.is_initialized():
        raise InputError(f"the script has started a process group of its own. {WITHOUT_DDP}")
    file = getattr(sys.modules["__main__"], "__file__", caller.f_code.co_filename)
    if hasattr(sys, "ps1") or "ipykernel" in sys.modules or not os.path.isfile(file):
        raise InputError(
            "ray_ddp.start finishes its run when the script ends, and here no file is running. Put "
            "the loop into a function, and call ray_ddp.fit(function)."
        )
    return Path(file).absolute()


def _uses_gpu(named: dict[str, object]) -> bool:
    modules = (each for each in named.values() if isinstance(each, torch.nn.Module))
    return any(is_gpu(parameter.device) for each in modules for parameter in each.parameters())
