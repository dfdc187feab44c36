"""Makes `torch.save` safe in a script that every rank runs, and that runs again at a resume."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator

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
def without_effect() -> Iterator[None]:
    """Keeps the code after a skipped loop, which sees later weights, from printing or saving."""
    save: Callable[..., None] = torch.save

    def unless_there(obj: object, f: object, *args: object, **kwargs: object) -> None:
        if not (isinstance(f, str | os.PathLike) and os.path.exists(f)):
            save(obj, f, *args, **kwargs)

    with contextlib.redirect_stdout(io.StringIO()), patched(torch, "save", unless_there):
        yield
