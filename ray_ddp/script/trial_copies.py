"""Gives each trial its own copy of what it saves with `torch.save`, since all share one folder."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from ray_ddp.utils.patching import patched


@contextlib.contextmanager
def saving_for_trial(labels: Sequence[str]) -> Iterator[None]:
    """Has the trial load, copy and rename its own copy. Use it inside `saving_atomically`.

    The copy of best.pt is best.LABEL.pt, by the first label. A fork reads those of its other labels
    until it has its own.
    """
    save: Callable[..., None] = torch.save
    load: Callable[..., object] = torch.load
    copy: Callable[..., object] = shutil.copyfile

    def copies_of(file: object) -> list[Path]:
        path = Path(file) if isinstance(file, str | os.PathLike) else None
        if path is None or (path.exists() and not path.is_file()):
            return []
        return [path.with_name(f"{path.stem}.{label}{path.suffix}") for label in labels]

    def own(file: object) -> object:
        return next(filter(Path.exists, copies_of(file)), file)

    def save_both(obj: object, f: object, *args: object, **kwargs: object) -> None:
        for file in (*copies_of(f)[:1], f):
            save(obj, file, *args, **kwargs)

    def load_own(f: object, *args: object, **kwargs: object) -> object:
        return load(own(f), *args, **kwargs)

    def copy_both(src: object, dst: object, **kwargs: object) -> object:
        if (source := own(src)) is not src:
            for file in copies_of(dst)[:1]:
                copy(source, file)
        return copy(source, dst, **kwargs)

    def renaming(rename: Callable[..., None]) -> Callable[..., None]:
        def rename_both(src: str, dst: str, **kwargs: object) -> None:
            sources, targets = copies_of(src), copies_of(dst)
            if kwargs or not (sources and targets and sources[0].exists()):
                return rename(src, dst, **kwargs)
            rename(sources[0], targets[0])
            copy(targets[0], sources[0])  # so that `dst` too appears whole
            rename(sources[0], dst)
            Path(src).unlink(missing_ok=True)

        return rename_both

    with (
        patched(torch, "save", save_both),
        patched(torch, "load", load_own),
        patched(shutil, "copyfile", copy_both),
        patched(os, "replace", renaming(os.replace)),
        patched(os, "rename", renaming(os.rename)),
    ):
        yield
