"""Runs a command, and turns its errors into a message and an exit code."""

import io
import os
import select
import sys
import threading
from collections.abc import Callable
from typing import NoReturn, TextIO

from ray_ddp.errors import RayDDPError, RunStopped, users_traceback
from ray_ddp.utils.wording import for_terminal

LAST_WORDS_SECONDS = 2.0


def run(main: Callable[[list[str]], object]) -> NoReturn:
    """Runs a command, turning errors into a message and an exit code."""
    if sys.stdout is None or sys.stderr is None:
        sys.exit("error: standard output or error is closed. Redirect it to /dev/null instead.")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    exit_code, message = 0, ""
    try:
        main(sys.argv[1:])
    except RunStopped as error:
        exit_code = error.exit_code
        message = "" if error.reported else str(error)[0].upper() + str(error)[1:]
    except RayDDPError as error:
        exit_code, message = error.exit_code, "" if error.reported else f"error: {error}"
    except KeyboardInterrupt:
        exit_code = 130
    except Exception as error:
        if not (isinstance(error, BrokenPipeError) and _has_no_reader(sys.stdout)):
            exit_code, message = 1, users_traceback(error)
    give_up = threading.Timer(LAST_WORDS_SECONDS, os._exit, [exit_code])
    if exit_code > 128:  # whoever sent the signal is not kept waiting by a reader
        give_up.start()
    message = f"{for_terminal(message)}\n" if message else ""
    for stream, last_words in ((sys.stdout, ""), (sys.stderr, message)):
        try:
            stream.write(last_words)
            stream.flush()
        except OSError:  # `| head`. Python would try once more as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    give_up.cancel()
    sys.exit(exit_code)


def program() -> list[str]:
    """Returns how to start a command as this one was started."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE")
    if "TORCHELASTIC_RUN_ID" in os.environ and ranks and ranks == os.environ.get("WORLD_SIZE"):
        return ["torchrun", "--standalone", "--nproc-per-node", ranks]
    return ["python"]


def _has_no_reader(stream: TextIO) -> bool:
    """A broken pipe of the recipe's own is a failure, and only the output's is not."""
    poll = select.poll()
    poll.register(stream, select.POLLERR)
    return bool(poll.poll(0))
