"""Classifies files with a saved run."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ray_ddp.data.cpu_fallback import helped_on
from ray_ddp.data.images.folders import images_under
from ray_ddp.engine.kernels import kernels_for
from ray_ddp.errors import InputError, users_traceback
from ray_ddp.inference.saved import SavedRun
from ray_ddp.integrations.huggingface import logits_of
from ray_ddp.report.pictures import class_name
from ray_ddp.startup.objectives import forward_of

FORMULA_STARTS = ("=", "+", "-", "@")


class Prediction(NamedTuple):
    path: Path
    label: str
    confidence: float


def list_files(names: Iterable[str]) -> list[Path]:
    """A folder stands for the images in it."""
    files: list[Path] = []
    for path in (Path(name).expanduser() for name in names):
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        files += images_under(path) if path.is_dir() else [path]
    if not files:
        raise InputError("there are no images in the given folders.")
    return files


def predict(
    run: SavedRun, files: Sequence[Path], device: torch.device, unreadable: dict[Path, str]
) -> Iterator[Prediction]:
    """Files that cannot be read go into `unreadable`, with the reason."""
    run.model.to(device)
    score = helped_on(device, _scores)
    pending = zip(files, run.read_files(files), strict=True)
    while chunk := list(itertools.islice(pending, run.settings["micro_batch_size"])):
        unreadable.update((path, read) for path, read in chunk if isinstance(read, str))
        good = [(path, read) for path, read in chunk if not isinstance(read, str)]
        if not good:
            continue
        with torch.no_grad(), kernels_for(device, run.settings["precision"]):
            scores = score(run, torch.stack([read for _, read in good]).to(device))
        if not isinstance(scores, torch.Tensor) or scores.ndim != 2 or scores.shape[1] < 2:
            raise InputError(
                "predict is for classifiers. For this model, use load_run(RUN).predict."
            )
        confidences, numbers = (part.tolist() for part in scores.float().softmax(1).max(1))
        for (path, _), number, confidence in zip(good, numbers, confidences, strict=True):
            yield Prediction(path, class_name(run.info.classes, number), confidence)


def _scores(run: SavedRun, inputs: torch.Tensor) -> object:
    if run.recipe.forward is None:
        return logits_of(run.model(inputs))
    labels = torch.zeros(len(inputs), dtype=torch.long, device=inputs.device)
    try:
        return forward_of(run.recipe, run.options)(run.model, [inputs, labels])[0]
    except Exception as error:
        raise InputError(
            f"the recipe's forward fails on a batch of (inputs, labels):\n"
            f"{users_traceback(error)}\nFor other batches, use load_run(RUN).predict(dataset)."
        ) from None


def as_text_cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    risky = text.lstrip().startswith(FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky else text
