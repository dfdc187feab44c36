"""A run in Weights & Biases."""

import io
import os
import threading
from collections.abc import Sequence

import wandb
from PIL import Image

from ray_ddp.report.trackers.clients import Opening, Row, Status

EXIT_CODES = {"finished": 0, "stopped": 255, "failed": 1}  # 255 is W&B's own for Ctrl-C
STATUS, LAST_ROW = "ray_ddp/status", "ray_ddp/last_row"  # in the tracked run's summary


class WandbRun:
    """A Client. Charts run along `step`: W&B's own counter would drop a step that is retaken."""

    def __init__(self, opening: Opening) -> None:
        link, self._refused = opening["link"], threading.Event()
        self._run = run = wandb.init(
            id=link["id"],
            entity=link.get("entity") or None,
            project=link.get("project") or None,
            name=os.environ.get("WANDB_NAME") or opening["name"],
            resume="allow",
            settings=wandb.Settings(
                console="off", stop_on_fatal_error=True, stop_fn=self._refused.set
            ),
        )
        run.config.update(opening["parameters"], allow_val_change=True)
        run.define_metric("*", step_metric="step")
        run.summary[STATUS] = "running"
        had = link.get("last_row", -1) if run.offline else run.summary.get(LAST_ROW, -1)
        self._last_row = min(had, opening["first_step"] - 1)
        self.link = {"entity": run.entity, "project": run.project, "last_row": self._last_row}
        self.where = f"run {run.id} at {os.path.dirname(run.dir) if run.offline else run.url}"

    def log_rows(self, rows: Sequence[Row]) -> None:
        self._check()
        for row in rows:
            if row["step"] > self._last_row:
                self._run.log({_key_for(name): value for name, value in row.items()})
                self._last_row = row["step"]
        self._run.summary[LAST_ROW] = self._last_row

    def log_picture(self, step: int, tag: str, png: bytes) -> None:
        self._run.log({_key_for(tag): wandb.Image(Image.open(io.BytesIO(png))), "step": step})

    def log_text(self, step: int, tag: str, text: str) -> None:
        self._run.log({_key_for(tag): text, "step": step})

    def end(self, status: Status) -> None:
        self._run.summary[STATUS] = status
        self._run.finish(EXIT_CODES[status])
        wandb.teardown()
        self._check()
        self.link["last_row"] = self._last_row

    def _check(self) -> None:
        if self._refused.is_set():
            raise RuntimeError("the server has stopped the tracked run, or refused its data")


def _key_for(name: str) -> str:
    return f"user/{name}" if name.startswith("_") or not name else name  # _step and the like
