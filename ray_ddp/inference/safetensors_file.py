"""Exports any model's weights as a safetensors file, and checks it by loading it back."""

import importlib.util
import json
import logging
from pathlib import Path

import torch
from torch import Tensor

from ray_ddp.checkpoint.formats.v1 import stored_info
from ray_ddp.checkpoint.weights import Weights, differing
from ray_ddp.errors import InputError, TrainingError
from ray_ddp.inference.saved import SavedRun
from ray_ddp.utils.wording import some_of

logger = logging.getLogger(__name__)


def export_safetensors(run: SavedRun, file: Path) -> None:
    """Writes the file, with tied weights once. It overwrites the model's weights to check it."""
    if not importlib.util.find_spec("safetensors"):
        raise InputError("--format safetensors needs: pip install safetensors")
    from safetensors.torch import load_file, load_model, save_file

    state = run.model.state_dict()
    if others := [name for name, value in state.items() if not _is_dense(value)]:
        raise InputError(
            f"safetensors holds only dense tensors, and the model's state has other values "
            f"({some_of(others)}). Use torch.save on ray_ddp.load_model(RUN).state_dict()."
        )
    expected = {name: t.clone(memory_format=torch.contiguous_format) for name, t in state.items()}
    metadata = {key: json.dumps(value) for key, value in stored_info(run.info).items()}
    metadata["format"] = "pt"  # which transformers asks for
    owners = _owners(state)
    save_file({n: t for n, t in expected.items() if n not in owners}, file, metadata | owners)
    for tensor in state.values():
        tensor.zero_()
    try:
        load_model(run.model, file)
    except RuntimeError as error:  # as for weights that are each a part of one tensor
        save_file(expected, file, metadata)
        run.model.load_state_dict(load_file(file))
        logger.warning(
            "Note: safetensors' load_model refuses this model (%s). The file has every name, for "
            "model.load_state_dict(safetensors.torch.load_file(FILE)).",
            str(error).partition(". ")[0],
        )
    if wrong := differing(expected, run.model.state_dict()):
        raise TrainingError(
            f"the file gives other weights ({some_of(wrong)}), so nothing was written."
        )


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def _owners(state: Weights) -> dict[str, str]:
    """Maps each name whose memory is all in another tensor to the first such tensor's name."""
    memory = {name: each.untyped_storage() for name, each in state.items() if each.numel()}
    whole: dict[int, str] = {}
    for name, storage in memory.items():
        if state[name].nbytes == storage.nbytes():
            whole.setdefault(storage.data_ptr(), name)
    owners = {name: whole.get(storage.data_ptr(), name) for name, storage in memory.items()}
    return {name: owner for name, owner in owners.items() if owner != name}
