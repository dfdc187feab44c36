"""A run in MLflow."""

import hashlib
import io
import math
import os
import re
import secrets
import time
from collections.abc import Mapping, Sequence

import mlflow
from mlflow.entities import Metric, Run, RunData
from mlflow.exceptions import MlflowException
from PIL import Image

from ray_ddp.config import Option
from ray_ddp.report.trackers.clients import Opening, Row, Status

STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
LINK_TAG, LAUNCH_TAG = "ray_ddp.id", "ray_ddp.launch"
MAX_KEY_LENGTH = 200


class MlflowRun:
    """A Client. It reads back what the tracked run has, and sends the values that differ."""

    def __init__(self, opening: Opening) -> None:
        self._client, self._launch = mlflow.MlflowClient(), secrets.token_hex(8)
        # Several, so that one resume with another MLFLOW_TRACKING_URI does not lose the first.
        known = opening["link"].get("runs", [])
        run = self._open(opening["name"], opening["link"]["id"], known)
        self._id = run.info.run_id
        self.link = {"runs": list(dict.fromkeys([self._id, *known]))}
        self.where = f"run {self._id} at {mlflow.get_tracking_uri()}"
        self._log_parameters(opening["parameters"], run.data)
        points = (
            p for key in run.data.metrics for p in self._client.get_metric_history(self._id, key)
        )
        in_order = sorted(points, key=lambda point: point.timestamp)
        self._had = {(point.key, point.step): point.value for point in in_order}
        # The later value of a step wins, and another node's clock may be behind.
        self._not_before = in_order[-1].timestamp + 1 if in_order else 0

    def _open(self, name: str, link_id: str, known: Sequence[str]) -> Run:
        if found := next(filter(self._exists, known), None):
            return mlflow.start_run(found)
        if experiment := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            mlflow.set_experiment(experiment)  # unlike start_run, safe if runs start together
        # A launch may have died before it could store the tracked run's id.
        tagged = f"tags.`{LINK_TAG}` = '{link_id}'"
        if unrecorded := mlflow.search_runs(filter_string=tagged, output_format="list"):
            return mlflow.start_run(unrecorded[0].info.run_id)
        return mlflow.start_run(run_name=name, tags={LINK_TAG: link_id})

    def _log_parameters(self, parameters: Mapping[str, Option], had: RunData) -> None:
        given = {key_for(name): str(value) for name, value in parameters.items()}
        mlflow.log_params({key: given[key] for key in given.keys() - had.params}, synchronous=True)
        changed = {  # a parameter cannot be replaced
            f"now.{key}": value
            for key, value in given.items()
            if had.params.get(key, value) != value or f"now.{key}" in had.tags
        }
        mlflow.set_tags(changed | {LAUNCH_TAG: self._launch}, synchronous=True)

    def _exists(self, run_id: str) -> bool:
        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def log_rows(self, rows: Sequence[Row]) -> None:
        now = max(int(time.time() * 1000), self._not_before)
        points = [
            Metric(key_for(name), value, now, int(row["step"]))
            for row in rows
            for name, value in row.items()
            if name != "step"
        ]
        if new := [point for point in points if self._is_new(point)]:
            self._client.log_batch(self._id, new, synchronous=True)

    def _is_new(self, point: Metric) -> bool:
        had = self._had.pop((point.key, point.step), None)
        return had is None or not (
            had == point.value or (math.isnan(had) and math.isnan(point.value))
        )

    def log_picture(self, step: int, tag: str, png: bytes) -> None:
        file = f"pictures/{key_for(tag)}/step-{step:08d}.png"
        self._client.log_image(self._id, Image.open(io.BytesIO(png)), file)

    def log_text(self, step: int, tag: str, text: str) -> None:
        self._client.log_text(self._id, text, f"texts/{key_for(tag)}/step-{step:08d}.txt")

    def end(self, status: Status) -> None:
        # After a crash, the next launch may have taken the run over by now.
        is_ours = self._client.get_run(self._id).data.tags.get(LAUNCH_TAG) == self._launch
        if is_ours or status == "finished":
            self._client.set_terminated(self._id, STATUSES[status])


def key_for(name: str) -> str:
    """Returns the name if MLflow takes it. Otherwise a digest keeps similar names apart."""
    key = re.sub(r"[^\w./ -]", "_", name)[:MAX_KEY_LENGTH]
    if any(not part or part.startswith(".") for part in key.split("/")):
        key = re.sub(r"[./]", "_", key) or "_"
    if key == name:
        return name
    return f"{key}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"
