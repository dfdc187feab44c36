"""metrics.jsonl: one JSON object a logged step."""

import json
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


def _logged_before(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] < step
    except (ValueError, KeyError, TypeError):
        return False
