"""Makes `torch.save` safe in a script that every rank runs, and that runs again or as trials."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from ray_ddp.utils.patching import patched


def saving_atomically() -> contextlib.AbstractContextManager[None]:
    """Each rank then reads a whole file, whichever of them has written it last."""
    save: Callable[..., None] = torch.save

    def by_rename(obj: object, f: object, *args: object, **kwargs: object) -> None:
        path = os.path.realpath(f) if isinstance(f, str | os.PathLike) else ""
        folder, name = os.path.split(path)
        if not os.access(folder, os.W_OK) or (os.path.exists(path) and not os.path.isfile(path)):
            return save(obj, f, *args, **kwargs)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as own:
            save(obj, os.path.join(own, name), *args, **kwargs)
            os.replace(os.path.join(own, name), path)

    return patched(torch, "save", by_rename)


@contextlib.contextmanager
def saving_for_trial(labels: Sequence[str]) -> Iterator[None]:
    """Gives a trial its own copy of each file that it saves, and has it load that copy.

    All trials have one working folder. The copy of best.pt is best.LABEL.pt, by the first label. A
    fork loads those of its other labels until it has its own. Use it inside `saving_atomically`.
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


@contextlib.contextmanager
def without_effect() -> Iterator[None]:
    """Keeps the code after a skipped loop, which sees later weights, from printing or saving."""
    save: Callable[..., None] = torch.save

    def unless_there(obj: object, f: object, *args: object, **kwargs: object) -> None:
        if not (isinstance(f, str | os.PathLike) and os.path.exists(f)):
            save(obj, f, *args, **kwargs)

    with contextlib.redirect_stdout(io.StringIO()), patched(torch, "save", unless_there):
        yield
