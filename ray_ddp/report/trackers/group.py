"""The trackers of one launch, as the engine sees them."""

import base64
import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Self

from PIL import Image

from ray_ddp.checkpoint.run_config import read_config
from ray_ddp.config import Config, Option, ResolvedConfig, named_options
from ray_ddp.errors import RunStopped
from ray_ddp.monitor import Monitor, NullMonitor
from ray_ddp.report.pictures import png
from ray_ddp.report.trackers.clients import Opening, Status, require_clients
from ray_ddp.report.trackers.link import LINKS, open_link, read_link
from ray_ddp.report.trackers.process import ClientProcess, report_failure
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import METRICS, Document


class Trackers:
    """A MetricLogger for --report-to, which does nothing before `start`.

    Its `with` block ends the tracked runs with `status`, and waits up to --storage-timeout for
    that. Set the status once the run's own files are written. A missing client raises InputError.
    """

    def __init__(self, config: Config, monitor: Monitor) -> None:
        require_clients(config.report_to)
        self._names, self._seconds = config.report_to or (), config.storage_timeout
        self._monitor = monitor
        self._processes: list[ClientProcess] = []
        self.status: Status = "failed"

    def start(self, folder: Folder, settings: Document, first_step: int) -> None:
        """Opens the tracked runs with `settings` of config.json, and the rows before that step."""
        if first_step == 0:  # a run that left no checkpoint may have been quite another
            folder.remove(LINKS)
        name, parameters = settings["name"], _parameters(settings)
        for tracker in self._names:
            link = open_link(folder, tracker, name)
            opening = Opening(name=name, parameters=parameters, first_step=first_step, link=link)
            try:
                self._processes.append(ClientProcess(tracker, opening, folder, self._seconds))
            except OSError as error:
                report_failure(tracker, str(error))
        if self._processes:
            for row in _rows_before(folder, first_step):
                self.log_metrics(row)

    def log_metrics(self, row: Mapping[str, float]) -> None:
        self._send({"row": row})

    def picture(self, step: int, tag: str, picture: Image.Image) -> None:
        if self._processes:
            self._send({"picture": [step, tag, base64.b64encode(png(picture)).decode()]})

    def text(self, step: int, tag: str, text: str) -> None:
        self._send({"text": [step, tag, text]})

    def flush(self) -> None:
        """Does not wait: the next launch sends a tracker what it has missed."""

    def _send(self, message: Mapping[str, object]) -> None:
        for process in self._processes:
            process.send(message)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        hurried = isinstance(error, RunStopped)  # a second Ctrl-C
        self._send({"end": "stopped" if hurried else self.status})
        deadline = time.monotonic() + (min(1, self._seconds) if hurried else self._seconds)
        with self._monitor.extend_timeout(), contextlib.ExitStack() as stack:
            for process in self._processes:
                stack.callback(process.close, deadline)


def report_finished_run(config: ResolvedConfig, folder: Folder, steps: int) -> None:
    """Sends a finished run to those trackers that have not seen it end. Hold the folder's lock."""
    behind = tuple(
        tracker
        for tracker in config.report_to or ()
        if read_link(folder, tracker, config.name).get("ended") != ["finished", steps]
    )
    if behind and (stored := read_config(folder)):
        with Trackers(dataclasses.replace(config, report_to=behind), NullMonitor()) as trackers:
            # The stored name is another if the folder is a copy.
            trackers.start(folder, stored["settings"] | {"name": config.name}, steps + 1)
            trackers.status = "finished"


def _parameters(settings: Document) -> dict[str, Option]:
    given = {name: value for name, value in settings.items() if name != "options"}
    return {
        name: ",".join(map(str, value)) if isinstance(value, list | tuple) else value
        for name, value in (given | named_options(settings["options"])).items()
    }


def _rows_before(folder: Folder, step: int) -> Iterator[Document]:
    for line in (folder.read(METRICS) or b"").splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if (row := json.loads(line))["step"] < step:
                yield row
