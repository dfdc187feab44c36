"""Runs a Reader in a process of its own, which reads while the ranks compute.

A thread would share the global generators with dropout, and the environment with the recipe.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.resource_tracker
import os
import pickle
import signal
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import NamedTuple

import cloudpickle

from ray_ddp.data.loader import LINGER_SECONDS
from ray_ddp.data.streams.kinds import Source
from ray_ddp.data.streams.materialized import pickled
from ray_ddp.data.streams.reader import Position, Reader, Resumed, Step
from ray_ddp.data.streams.stream import Stream, single_process
from ray_ddp.errors import InputError, RayDDPError, users_traceback
from ray_ddp.recipe import Batch
from ray_ddp.utils.sigterm import handle_sigterm, hold_sigterm
from ray_ddp.utils.torch_settings import get_torch_settings, set_torch_settings

STEPS_AHEAD = 2


class _Failure(NamedTuple):
    error: Exception


class ReadAhead:
    """Is a `Reader` of a stream that the process makes anew. Call `close` when done with it."""

    def __init__(self, stream: Stream, batch_size: int, drop_last: bool, seed: int) -> None:
        try:
            task = cloudpickle.dumps((stream.make, batch_size, drop_last, seed))
        except (pickle.PickleError, TypeError) as error:
            raise InputError(
                f"the recipe's data() cannot be sent to a loader process ({error}). Open the "
                "stream inside it, or drop --loader-workers."
            ) from None
        context = multiprocessing.get_context("spawn")  # for the reasons that Loader has
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, task, get_torch_settings()))
        self._process.daemon, self._asked = True, 0
        multiprocessing.resource_tracker.ensure_running()  # whose start would unblock SIGTERM
        with hold_sigterm(), theirs:
            self._process.start()
        try:
            self.first, self.first_anchor, self.files = self._answer()
        except BaseException:
            self.close()
            raise

    def next_step(self) -> Step:
        while self._asked <= STEPS_AHEAD:
            self._ask(None)
            self._asked += 1
        self._asked -= 1
        return self._answer()

    def seek(self, position: Position, tick: Callable[[], None]) -> Resumed:
        self._ask(position)
        while (resumed := self._answer()) is None:
            tick()
        return resumed

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _ask(self, position: Position | None) -> None:
        with contextlib.suppress(OSError):  # the answers that it has left come first
            self._pipe.send(position)

    def _answer(self) -> Batch:
        try:
            answer = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode
            raise RuntimeError(f"the stream's loader process ended with code {code}") from None
        if isinstance(answer, _Failure):
            raise answer.error
        return answer


def _serve(pipe: Connection, task: bytes, torch_settings: Mapping[str, object]) -> None:
    """Answers None with the next step, and a position by seeking it."""
    set_torch_settings(torch_settings)
    # Ctrl-C and SIGTERM may go to every process, but the rank needs this one to reach a save.
    os.setpgid(0, 0)
    handle_sigterm(lambda *_: signal.alarm(LINGER_SECONDS))
    threading.Thread(target=_end_with_parent, daemon=True).start()

    def answer(value: object) -> None:
        pipe.send_bytes(pickled(value))

    try:
        make: Callable[[], Source]
        make, *settings = pickle.loads(task)
        with single_process():
            reader = Reader(Stream(make(), make), *settings)
        answer((reader.first, reader.first_anchor, reader.files))
        tick = functools.partial(answer, None)
        while True:
            position = pipe.recv()
            answer(reader.next_step() if position is None else reader.seek(position, tick))
    except Exception as error:
        text = f"the stream failed in its loader process:\n{users_traceback(error)}"
        with contextlib.suppress(EOFError, OSError):
            answer(_Failure(error if isinstance(error, RayDDPError) else RuntimeError(text)))
            while True:  # an exit could reset the pipe before the rank has read it all
                pipe.recv()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
