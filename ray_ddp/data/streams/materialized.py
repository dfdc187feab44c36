"""Samples of a stream that are kept in memory, or sent to another rank."""

import io
import pickle
from collections.abc import Iterable

import cloudpickle
import numpy as np
import torch

from ray_ddp.data.streams.kinds import Source, declared_classes
from ray_ddp.data.streams.stream import Pass
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch

MAX_SAMPLES, MAX_BYTES = 1_000_000, 2 << 30  # of a stream that is held whole


class Materialized:
    """A map-style set of pickled samples, so that each reading gives a fresh copy."""

    def __init__(self, pickles: Iterable[bytes] = (), classes: tuple[str, ...] = ()) -> None:
        self.pickles, self.classes = list(pickles), classes

    def __len__(self) -> int:
        return len(self.pickles)

    def __getitem__(self, index: int) -> Batch:
        return pickle.loads(self.pickles[index])


def materialize(source: Source, title: str, seed: int) -> Materialized:
    """Reads the stream to its end. Raises InputError, with its `title`, beyond the limits."""
    held, size = Materialized(classes=declared_classes(source)), 0
    reading = Pass(source, None, 1, seed)
    try:
        with reading.unchunked() as samples:
            for content in map(pickled, samples):
                held.pickles.append(content)
                if len(held.pickles) > MAX_SAMPLES or (size := size + len(content)) > MAX_BYTES:
                    raise InputError(
                        f"the {title} is a stream of more than {MAX_SAMPLES:,} samples or "
                        f"{MAX_BYTES >> 30} GiB, and is held in memory to be scored. End it "
                        "sooner, with .take(n), .limit(n) or itertools.islice, or use a map-style "
                        "Dataset."
                    )
    finally:
        reading.close()
    return held


def pickled(samples: Batch) -> bytes:
    """Raises InputError for what cannot be pickled."""
    try:
        _Pickler(buffer := io.BytesIO()).dump(samples)
    except (pickle.PickleError, TypeError) as error:
        raise InputError(
            f"a stream's samples are sent to the workers, and these cannot be ({error}). Yield "
            "tensors, arrays, numbers and text, in tuples, lists and dicts."
        ) from None
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    """torch's own way is slow, and takes along all of the tensor that a row is a view of."""

    def reducer_override(self, value: object) -> object:
        if not (isinstance(value, torch.Tensor) and value.layout == torch.strided):
            return super().reducer_override(value)
        if type(value) is torch.Tensor and value.dtype is not torch.bfloat16:
            array = value.numpy(force=True)
            return _tensor, (array.tobytes(), array.dtype.str, array.shape)
        return value.detach().cpu().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _tensor(content: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(content, dtype).reshape(shape).copy())
