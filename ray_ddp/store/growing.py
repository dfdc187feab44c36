"""A file that is only ever added to. S3 cannot append, so there it is uploaded again."""

import time

from ray_ddp.store.folder import DiskFolder, Folder

UPLOAD_SECONDS = 10
UPLOAD_BYTES_PER_SECOND = 100_000  # a long file is uploaded less often


class GrowingFile:
    def __init__(self, folder: Folder, name: str, start: bytes = b"") -> None:
        self.folder, self.name = folder, name
        self.size = len(start)
        self._content = bytearray(b"" if isinstance(folder, DiskFolder) else start)
        self._uploaded_size, self._uploaded_at = self.size, time.monotonic()
        folder.write(name, start)

    def append(self, content: bytes) -> None:
        offset, self.size = self.size, self.size + len(content)
        if isinstance(self.folder, DiskFolder):
            self.folder.write_from(self.name, offset, content)
            return
        self._content += content
        wait = max(UPLOAD_SECONDS, self.size / UPLOAD_BYTES_PER_SECOND)
        if time.monotonic() - self._uploaded_at > wait:
            self.flush()

    def flush(self) -> None:
        if self._content and self._uploaded_size != self.size:
            self.folder.write(self.name, bytes(self._content))
            self._uploaded_size, self._uploaded_at = self.size, time.monotonic()
