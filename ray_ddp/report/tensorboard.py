"""Writes TensorBoard's event files into the run folder, wherever that is."""

import io
import re
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ray_ddp.report.pictures import png
from ray_ddp.store.folder import DiskFolder, Folder
from ray_ddp.store.growing import GrowingFile

EVENTS = "tensorboard"
MAX_UPLOAD_BYTES = 1 << 20  # on S3 a new file starts here, so that uploads stay small
MAX_HISTOGRAMS = 64
HISTOGRAM_SAMPLE = 100_000
TAGS = {
    "lr": "optimizer/learning_rate",
    "grad_norm": "optimizer/gradient_norm",
    "samples_per_second": "speed/samples_per_second",
    "data_ms": "speed/data_ms",
    "compute_ms": "speed/compute_ms",
    "sync_ms": "speed/sync_ms",
}


class EventWriter:
    def __init__(self, folder: Folder, first_step: int) -> None:
        self.folder = folder
        self._start_file()
        # Makes readers drop what an earlier launch logged from this step on. The Python reader
        # ignores a run's first such marker, so a fresh run writes one too.
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def _start_file(self) -> None:
        # Readers go through files in name order, and another node's clock may be behind.
        stamps = (re.search(r"tfevents\.(\d+)", name) for name in self.folder.names(EVENTS))
        stamp = max([int(time.time()), *(int(found[1]) + 1 for found in stamps if found)])
        self.file = GrowingFile(self.folder, f"{EVENTS}/events.out.tfevents.{stamp}.ray_ddp")
        self._write(file_version="brain.Event:2")

    def _write(self, **fields: Any) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.file.append(record.getvalue())
        if self.file.size > MAX_UPLOAD_BYTES and not isinstance(self.folder, DiskFolder):
            self.file.flush()
            self._start_file()

    def flush(self) -> None:
        self.file.flush()

    def hyperparameters(self, values: Mapping[str, Any]) -> None:
        given = {name: value for name, value in values.items() if value is not None}
        self._write(summary=hparams_pb(given, trial_id=str(self.folder).rpartition("/")[2]))

    def scalars(self, row: Mapping[str, Any]) -> None:
        values = [
            Summary.Value(tag=TAGS.get(name) or name.replace("_", "/", 1), simple_value=value)
            for name, value in row.items()
            if name not in ("step", "epoch", "val_samples")
        ]
        self._write(step=row["step"], summary=Summary(value=values))

    def picture(self, step: int, tag: str, picture: Image.Image) -> None:
        image = Summary.Image(
            height=picture.height, width=picture.width, encoded_image_string=png(picture)
        )
        self._write(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def histograms(self, step: int, tensors: Mapping[str, torch.Tensor]) -> None:
        names = list(tensors)[:: -(-len(tensors) // MAX_HISTOGRAMS)]
        values = [Summary.Value(tag=f"weights/{n}", histo=_histogram(tensors[n])) for n in names]
        self._write(step=step, summary=Summary(value=values))


def _histogram(tensor: torch.Tensor) -> HistogramProto:
    sample = tensor.flatten()[:: 1 + tensor.numel() // HISTOGRAM_SAMPLE].real.double().numpy()
    values = sample[np.isfinite(sample)]
    values = values if values.size else np.zeros(1)
    counts, edges = np.histogram(values, bins=30)
    return HistogramProto(
        min=values.min(),
        max=values.max(),
        num=values.size,
        sum=values.sum(),
        sum_squares=np.square(values).sum(),
        bucket_limit=edges[1:].tolist(),
        bucket=counts.tolist(),
    )
