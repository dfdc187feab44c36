"""A file that is only ever added to. S3 cannot append, so there it is uploaded again."""

import time

from ray_ddp.store.folder import DiskFolder, Folder

UPLOAD_SECONDS = 10
UPLOAD_BYTES_PER_SECOND = 100_000  # a long file is uploaded less often


class GrowingFile:
    """While it holds something back, its `flush` is in the folder's `unsent`."""

    def __init__(self, folder: Folder, name: str, start: bytes = b"") -> None:
        self.folder, self.name = folder, name
        self.size = len(start)
        self._content = bytearray(b"" if isinstance(folder, DiskFolder) else start)
        folder.write(name, start)
        self._uploaded_at = time.monotonic()

    def append(self, content: bytes) -> None:
        self.size += len(content)
        if isinstance(self.folder, DiskFolder):
            self.folder.append(self.name, content)
            return
        self._content += content
        self.folder.unsent[self.name] = self.flush
        wait = max(UPLOAD_SECONDS, self.size / UPLOAD_BYTES_PER_SECOND)
        if time.monotonic() - self._uploaded_at > wait:
            self.flush()

    def flush(self) -> None:
        if self.name in self.folder.unsent:
            self.folder.write(self.name, bytes(self._content))
            del self.folder.unsent[self.name]
            self._uploaded_at = time.monotonic()
