"""metrics.jsonl: one JSON object a logged step."""

import json
import sys
from collections.abc import Mapping

from ray_ddp.store.folder import Folder
from ray_ddp.store.growing import GrowingFile
from ray_ddp.store.run import METRICS, json_line


class JsonlLogger:
    """A MetricLogger. It drops the rows from `first_step` on, whose steps are taken again."""

    def __init__(self, folder: Folder, first_step: int) -> None:
        earlier = (folder.read(METRICS) or b"").splitlines(keepends=True)
        kept = b"".join(line for line in earlier if _logged_before(line, first_step))
        self._file = GrowingFile(folder, METRICS, kept)

    def log_metrics(self, row: Mapping[str, float]) -> None:
        self._file.append(json_line(row))

    def flush(self) -> None:
        self._file.flush()


def last_logged_step(folder: Folder) -> int:
    for line in reversed((folder.read(METRICS) or b"").splitlines(keepends=True)):
        if _logged_before(line, sys.maxsize):
            return int(json.loads(line)["step"])
    return 0


def _logged_before(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] < step
    except (ValueError, KeyError, TypeError):
        return False
