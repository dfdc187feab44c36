"""Keeps a trial from reading a file that another trial has written.

All trials have one working folder. `torch.save` and `torch.load` use a copy of the trial's own. Any
other file belongs to the trials that write it, and a ledger beside the runs says which those are.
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
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from ray_ddp.config import TrialInfo
from ray_ddp.data.cache import cache_root
from ray_ddp.errors import refuse_inexact
from ray_ddp.store.folder import DiskFolder, Folder, split_location
from ray_ddp.utils.patching import patched
from ray_ddp.utils.wording import printable

# Libraries share these on purpose.
CACHES = re.compile(r"(^|/)(\.(?!\./)|__pycache__/|cache/|torchinductor)")
WRITES, RELOADS = "writes", "reloads"
_ledgers: list["Ledger"] = []  # the one in use in this process, if any


@contextlib.contextmanager
def saving_for_trial(labels: Sequence[str]) -> Iterator[None]:
    """Gives a trial its own copy of each file that it saves, and has it load that copy.

    The copy of best.pt is best.LABEL.pt, by the first label. A fork loads those of its other labels
    until it has its own. Use it inside `saving_atomically`.
    """
    save: Callable[..., None] = torch.save
    load: Callable[..., object] = torch.load

    def copies_of(file: object) -> list[Path]:
        path = Path(file) if isinstance(file, str | os.PathLike) else None
        if path is None or (path.exists() and not path.is_file()):
            return []
        return [path.with_name(f"{path.stem}.{label}{path.suffix}") for label in labels]

    def save_both(obj: object, f: object, *args: object, **kwargs: object) -> None:
        for file in (*copies_of(f)[:1], f):
            save(obj, file, *args, **kwargs)

    def load_own(f: object, *args: object, **kwargs: object) -> object:
        return load(next(filter(Path.exists, copies_of(f)), f), *args, **kwargs)

    with patched(torch, "save", save_both), patched(torch, "load", load_own):
        yield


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
                module = importlib.import_module("safetensors.torch")  # which opens files in Rust
                for name, place, writes in ("serialize_file", 1, True), ("safe_open", 0, False):
                    noting = self._noting(getattr(module, name), place, writes)
                    stack.enter_context(patched(module, name, noting))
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

    def _noting(
        self, function: Callable[..., object], place: int, writes: bool
    ) -> Callable[..., object]:
        def noting(*args: object, **kwargs: object) -> object:
            self.note(args[place] if args[place:] else kwargs.get("filename"), writes)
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
            _ledgers[-1].note(arguments[0], False)
            _ledgers[-1].note(arguments[1], True)

    sys.addaudithook(hook)
