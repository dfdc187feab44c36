"""Keeps what can be read only once in a temporary file, as a map-style set."""

import contextlib
import os
import pickle
import shutil
import struct
import tempfile
import weakref
from collections.abc import Iterable

from ray_ddp.data.streams.kinds import Source, declared_classes
from ray_ddp.data.streams.materialized import Materialized, pickled
from ray_ddp.data.streams.stream import Pass
from ray_ddp.errors import InputError
from ray_ddp.inference.progress import progress
from ray_ddp.recipe import Batch

DISK_SHARE = 0.5  # of the free space, at which an endless stream is refused
SPAN = struct.Struct("QQ")  # a sample's size and place


class _Files:
    """Two files without a name, so that nobody else reads them and no kill leaves them behind."""

    __slots__ = ("__weakref__", "contents", "spans")  # the dry run does not look into these

    def __init__(self) -> None:
        self.contents, self.spans = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        for file in (self.contents, self.spans):
            weakref.finalize(self, file.close)


class Spool(Materialized):
    """Its memory does not grow with the samples."""

    def __init__(self, samples: Iterable[Batch], title: str, classes: tuple[str, ...] = ()) -> None:
        """Raises InputError, with the `title`, if the samples take too much of the disk."""
        super().__init__(classes=classes)
        files, folder, self._count, size = _Files(), tempfile.gettempdir(), 0, 0
        self._files, room = files, DISK_SHARE * shutil.disk_usage(folder).free
        with progress("Reading", None) as advance:
            for content in map(pickled, samples):
                files.spans.write(SPAN.pack(len(content), size))
                size += files.contents.write(content)
                self._count += 1
                if size + self._count * SPAN.size > room:
                    raise InputError(
                        f"the {title} takes more than half of the free space in {folder}. Set "
                        "TMPDIR to a larger disk, or end a stream sooner, with .take(n), .limit(n) "
                        "or itertools.islice."
                    )
                advance(1)
        files.contents.flush()
        files.spans.flush()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Batch:
        place = range(self._count)[index] * SPAN.size
        span = SPAN.unpack(os.pread(self._files.spans.fileno(), SPAN.size, place))
        return pickle.loads(os.pread(self._files.contents.fileno(), *span))


def spooled(source: Source, title: str, seed: int) -> Spool:
    """Reads a stream to its end, with the draws that it had in training."""
    with contextlib.closing(Pass(source, None, 1, seed)) as reading, reading.unchunked() as samples:
        return Spool(samples, title, declared_classes(source))
