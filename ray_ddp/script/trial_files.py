"""Keeps a trial from reading a file that another trial has written.

All trials have one working folder. A file belongs to the trials that write it, and a ledger beside
the runs says which those are.
"""

import contextlib
import functools
import hashlib
import importlib
import json
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from ray_ddp.config import TrialInfo
from ray_ddp.data.cache import cache_root
from ray_ddp.errors import refuse_inexact
from ray_ddp.store.folder import DiskFolder, Folder, split_location
from ray_ddp.utils.patching import patched
from ray_ddp.utils.wording import printable

# Libraries share these on purpose.
CACHES = re.compile(r"(^|/)(\.(?!\./)|__pycache__/|cache/|torchinductor)")
# These open files in Rust. Each has the place of its file argument, and whether it writes.
SAFETENSORS = (
    ("safetensors.torch", "serialize_file", 1, True),
    ("safetensors.torch", "safe_open", 0, False),
    ("safetensors", "safe_open", 0, False),
)
WRITES, RELOADS = "writes", "reloads"
_ledgers: list["Ledger"] = []  # the one in use in this process, if any


class Ledger:
    """Which trials write each file, and which read it back.

    A trial adds its entry and then looks for the others', so two cannot miss each other.
    """

    def __init__(self, trial: TrialInfo, run: Folder) -> None:
        self._own, self._lineage = trial.labels[0], set(trial.labels)
        storage = split_location(run.location)[0]
        if isinstance(run, DiskFolder):
            self._path = Path(storage, f".files{trial.tuner}.jsonl").absolute()
        else:
            name = hashlib.sha256(f"{storage}{trial.tuner}".encode()).hexdigest()
            self._path = cache_root() / f"files-{name}.jsonl"
        self._run, self._working = f"{os.path.realpath(str(run))}/", os.getcwd()
        self._labels = defaultdict[tuple[str, str], set[str]](set)
        self._offset, self._thread = 0, threading.local()
        self._has_started = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Raises InputError within the block, where a file is opened that trials would share."""
        _install_audit_hook()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(ImportError):
                for name, function, place, writes in SAFETENSORS:
                    module = importlib.import_module(name)
                    noting = _noting(getattr(module, function), place, writes)
                    stack.enter_context(patched(module, function, noting))
            _ledgers.append(self)
            stack.callback(_ledgers.remove, self)
            yield

    def start(self) -> None:
        """Records writes from now on. Those before the run prepare data, which trials may share."""
        self._has_started = True

    def note(self, file: object, writes: bool) -> None:
        """Call before the file is opened."""
        if getattr(self._thread, "is_busy", False) or not isinstance(file, str | os.PathLike):
            return
        self._thread.is_busy = True  # since the ledger is a file too
        try:
            if not writes:
                self._note_read(file)
            elif self._has_started:
                self._note_write(os.path.realpath(file))
        finally:
            self._thread.is_busy = False

    def note_rename(self, source: object, target: object) -> None:
        """Call before a file or a folder is renamed."""
        if isinstance(source, str | os.PathLike) and isinstance(target, str | os.PathLike):
            is_folder = os.path.isdir(source)
            for file in Path(source).rglob("*") if is_folder else [Path(source)]:
                if not file.is_dir():
                    self.note(file, False)
                    self.note(Path(target, file.relative_to(source)), True)

    def _note_write(self, path: str) -> None:
        is_special = os.path.exists(path) and not os.path.isfile(path)
        is_ours = path.startswith((self._run, f"{cache_root()}/"))
        if not (is_special or is_ours or CACHES.search(os.path.relpath(path, self._working))):
            self._add(WRITES, path)
            _refuse(path, self._labels[RELOADS, path] - {self._own})

    def _note_read(self, file: str | os.PathLike[str]) -> None:
        self._catch_up()
        if self._labels and (WRITES, path := os.path.realpath(file)) in self._labels:
            if self._own in self._labels[WRITES, path]:
                self._add(RELOADS, path)
            _refuse(path, self._labels[WRITES, path] - self._lineage)

    def _add(self, use: str, path: str) -> None:
        if self._own not in self._labels[use, path]:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as ledger:
                ledger.write(json.dumps([use, path, self._own]) + "\n")
        self._catch_up()

    def _catch_up(self) -> None:
        offset = self._offset
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as ledger:
            ledger.seek(offset)
            for line in (line for line in ledger if line.endswith(b"\n")):
                with contextlib.suppress(ValueError):  # a crash may have cut a line short
                    use, path, label = json.loads(line)
                    self._labels[use, path].add(label)
                self._offset = offset = offset + len(line)


def _noting(function: Callable[..., object], place: int, writes: bool) -> Callable[..., object]:
    def noting(*args: object, **kwargs: object) -> object:
        for ledger in _ledgers[-1:]:  # a module that has imported this may outlive the trial
            ledger.note(args[place] if args[place:] else kwargs.get("filename"), writes)
        return function(*args, **kwargs)

    return noting


def _refuse(path: str, others: set[str]) -> None:
    if others:
        refuse_inexact(
            False,
            f"this trial shares {printable(path)} with {min(others)}, so one would read what the "
            "other has written. Put the searched values into the file's name, or give its path to "
            "torch.save and torch.load, which keep a copy for each trial. Make a file that all "
            "trials need before ray_ddp.start.",
        )


@functools.cache
def _install_audit_hook() -> None:
    """Python cannot remove such a hook, so there is one for all ledgers."""

    def hook(event: str, arguments: tuple) -> None:
        if event == "open" and _ledgers:
            _ledgers[-1].note(arguments[0], bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
        elif event == "os.rename" and _ledgers:
            _ledgers[-1].note_rename(*arguments[:2])

    sys.addaudithook(hook)
