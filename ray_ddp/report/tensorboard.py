"""Writes TensorBoard's event files into the run folder, wherever that is."""

import io
import re
import time
from collections.abc import Mapping

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ray_ddp.config import Option
from ray_ddp.report.pictures import png
from ray_ddp.store.folder import DiskFolder, Folder
from ray_ddp.store.growing import GrowingFile

EVENTS = "tensorboard"
MAX_UPLOAD_BYTES = 1 << 20  # on S3 a new file starts here, so that uploads stay small
PREFIXES = {
    "train_": "train/",
    "val_": "val/",
    "lr_": "optimizer/learning_rate/",
    "grad_norm_": "optimizer/gradient_norm/",
}
TAGS = {
    "lr": "optimizer/learning_rate",
    "grad_norm": "optimizer/gradient_norm",
    "samples_per_second": "speed/samples_per_second",
    "tokens_per_second": "speed/tokens_per_second",
    "mfu": "speed/mfu",
    "data_ms": "speed/data_ms",
    "compute_ms": "speed/compute_ms",
    "sync_ms": "speed/sync_ms",
    "peak_memory_gb": "speed/peak_memory_gb",
}


class EventWriter:
    """A MetricLogger that also takes pictures and histograms."""

    def __init__(self, folder: Folder, first_step: int) -> None:
        self.folder = folder
        self._start_file()
        # Makes readers drop what an earlier launch logged from this step on. The Python reader
        # ignores a run's first such marker, so a fresh run writes one too.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def _start_file(self) -> None:
        # Readers go through files in name order, and another node's clock may be behind.
        stamps = (re.search(r"tfevents\.(\d+)", name) for name in self.folder.names(EVENTS))
        stamp = max([int(time.time()), *(int(found[1]) + 1 for found in stamps if found)])
        self.file = GrowingFile(self.folder, f"{EVENTS}/events.out.tfevents.{stamp}.ray_ddp")
        self._write(Event(file_version="brain.Event:2"))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        self.file.append(record.getvalue())
        if self.file.size > MAX_UPLOAD_BYTES and not isinstance(self.folder, DiskFolder):
            self.file.flush()
            self._start_file()

    def flush(self) -> None:
        self.file.flush()

    def hyperparameters(self, values: Mapping[str, Option]) -> None:
        given = {name: value for name, value in values.items() if value is not None}
        self._write(Event(summary=hparams_pb(given, trial_id=str(self.folder).rpartition("/")[2])))

    def log_metrics(self, row: Mapping[str, float]) -> None:
        values = [
            Summary.Value(tag=_tag(name), simple_value=value)
            for name, value in row.items()
            if name not in ("step", "epoch", "val_samples")
        ]
        self._write(Event(step=int(row["step"]), summary=Summary(value=values)))

    def picture(self, step: int, tag: str, picture: Image.Image) -> None:
        image = Summary.Image(
            height=picture.height, width=picture.width, encoded_image_string=png(picture)
        )
        self._write(Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)])))

    def text(self, step: int, tag: str, text: str) -> None:
        # TensorBoard renders Markdown, in which an indented block stays as it is.
        block = "".join(f"    {line}\n" for line in text.splitlines())
        self._write(Event(step=step, summary=text_pb(tag, block.encode(errors="replace"))))

    def histograms(self, step: int, samples: Mapping[str, np.ndarray]) -> None:
        values = [Summary.Value(tag=tag, histo=_histogram(each)) for tag, each in samples.items()]
        self._write(Event(step=step, summary=Summary(value=values)))


def _tag(name: str) -> str:
    prefix = next((each for each in PREFIXES if name.startswith(each)), "")
    return TAGS.get(name) or PREFIXES.get(prefix, "") + name.removeprefix(prefix)


def _histogram(sample: np.ndarray) -> HistogramProto:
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
