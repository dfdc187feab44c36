"""The process of one client: JSON lines come in on standard input, and replies go out.

After an Opening, a message is {"row": ...}, {"picture": [step, tag, base64]},
{"text": [step, tag, text]} or {"end": status}. The first reply has "link" and "where", and the
last either "link" and "ended", or "error". "no_media" may come between them.
"""

import base64
import contextlib
import itertools
import json
import math
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable

from ray_ddp.report.trackers.clients import Client, Opening
from ray_ddp.store.run import Document
from ray_ddp.utils.sigterm import handle_sigterm


def main(name: str, seconds: float) -> None:
    """Once the input has ended, the client has `seconds` left."""
    lines, replies = os.fdopen(os.dup(0), "rb"), os.dup(1)
    handle_sigterm(signal.SIG_IGN)  # rank 0 still has its last rows to give
    for standard in (0, 1):  # clients print and prompt, and their helpers would hold the pipes
        os.dup2(os.open(os.devnull, os.O_RDWR), standard)
    messages: queue.SimpleQueue[Document] = queue.SimpleQueue()
    opening = json.loads(lines.readline())
    threading.Thread(target=_listen, args=(lines, messages, seconds), daemon=True).start()

    def reply(**content: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # rank 0 is gone
            os.write(replies, json.dumps(content).encode() + b"\n")

    try:
        _serve(_open(name, opening), messages, reply)
    except BaseException as error:
        reply(error=f"{type(error).__name__}: {error}")
    _leave()


def _open(name: str, opening: Opening) -> Client:
    if name == "mlflow":
        from ray_ddp.report.trackers.mlflow_client import MlflowRun

        return MlflowRun(opening)
    from ray_ddp.report.trackers.wandb_client import WandbRun

    return WandbRun(opening)


def _listen(lines: Iterable[bytes], messages: queue.SimpleQueue[Document], seconds: float) -> None:
    for line in lines:
        if line.endswith(b"\n"):
            messages.put(json.loads(line))
    messages.put({"end": "failed"})  # counts only if rank 0 died without a word
    time.sleep(seconds)
    _leave()


def _leave() -> None:
    """Ends the client's helpers too, and skips its exit hooks, which would say "finished"."""
    os.killpg(os.getpid(), signal.SIGKILL)


def _serve(
    client: Client, messages: queue.SimpleQueue[Document], reply: Callable[..., None]
) -> None:
    reply(link=client.link, where=client.where)
    media_work, last_row = True, None
    while True:
        waiting = [messages.get() for _ in range(max(1, messages.qsize()))]
        for is_row, group in itertools.groupby(waiting, lambda message: "row" in message):
            if is_row:
                rows = [_numbers(message["row"]) for message in group]
                client.log_rows(rows)
                last_row = rows[-1]["step"]
                continue
            for message in group:
                if "end" in message:
                    client.end(message["end"])
                    reply(link=client.link, ended=[message["end"], last_row])
                    return
                try:
                    if media_work:
                        _log_media(client, message)
                except Exception as error:  # MLflow stores them apart, perhaps out of our reach
                    media_work = False
                    reply(no_media=f"{type(error).__name__}: {error}")


def _log_media(client: Client, message: Document) -> None:
    if "text" in message:
        step, tag, text = message["text"]
        client.log_text(step, tag, text.encode(errors="replace").decode())  # lone surrogates
    else:
        step, tag, content = message["picture"]
        client.log_picture(step, tag, base64.b64decode(content))


def _numbers(row: Document) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in row.items()}


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
