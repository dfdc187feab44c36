"""The loss of each label of a causal language model, with no work spent on other tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from ray_ddp.data.labels import NO_LABEL
from ray_ddp.data.transfer import host_copy
from ray_ddp.integrations.causal.joining import join_rows, to_tensor
from ray_ddp.integrations.huggingface import pretrained_in
from ray_ddp.parallel.patching import replaced_forwards
from ray_ddp.recipe import Batch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

KEYS = {"input_ids", "labels", "attention_mask", "position_ids"}
CHUNK_LOGITS, LEAST_CHUNK_TOKENS = 1 << 26, 256
# Whose hooks do not depend on a batch's shape. Any other may, as NEFTune's noise does.
HARMLESS_HOOKS = "transformers.", "torch.distributed.", "ray_ddp.parallel.sharding.passes"


@dataclass(frozen=True)
class Packing:
    """The short cuts that the check has found to give a model's own gradient."""

    backbone: str  # the part whose `last_hidden_state` the output layer reads
    longest_row: float  # that can be joined to others; 0 if none can
    settings: Mapping[str, object]  # of the model when it was checked, which a callback may change

    def applies_to(self, model: nn.Module, batch: Batch) -> bool:
        is_as_checked = settings_of(model) == self.settings and not _is_patched(model)
        return is_as_checked and is_text_batch(batch)

    def reused_layers(self, model: nn.Module) -> list[nn.Module]:
        """Returns the layers that are called again for each chunk of the output layer."""
        backbones = {each.get_submodule(self.backbone) for each in pretrained_in(model)}
        inside = {layer for each in backbones for layer in each.modules()} - backbones
        return [layer for layer in model.modules() if layer not in inside]


class TokenLosses(NamedTuple):
    values: Tensor  # the cross-entropy of each label that counts, row by row
    rows: np.ndarray  # of each


def causal_model(model: nn.Module) -> "PreTrainedModel | None":
    """Returns the first Hugging Face model in `model`, if it continues texts."""
    found = cast("PreTrainedModel | None", next(pretrained_in(model), None))
    generates = found is not None and hasattr(found, "generate")
    return found if generates and found and not found.config.is_encoder_decoder else None


def is_text_batch(batch: Batch) -> bool:
    """Tells whether it has a label for each token, and nothing but their mask or positions."""
    if not (isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys() <= KEYS):
        return False
    shapes = {getattr(each, "shape", ()) for each in batch.values()}
    return len(shapes) == 1 and len(shapes.pop()) == 2 and not batch["labels"].is_floating_point()


def count_tokens(batch: Mapping[str, Tensor]) -> Tensor | int:
    """Counts those that are no padding."""
    mask = batch.get("attention_mask")
    return batch["input_ids"].numel() if mask is None else (mask != 0).sum()


def token_losses(
    model: nn.Module, batch: Mapping[str, Tensor], packing: Packing | None
) -> TokenLosses:
    """Runs the model. A batch without any label gives zeros, so that it has a gradient."""
    on_host = {name: _on_host(each) for name, each in batch.items()}
    device, labels = batch["labels"].device, on_host["labels"]
    following = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=NO_LABEL).ravel()
    counted = np.flatnonzero(following != NO_LABEL)
    wanted = counted if len(counted) else np.arange(min(2, len(following)))
    targets, rows = to_tensor(following[wanted], device), wanted // labels.shape[1]
    inputs = {name: each for name, each in batch.items() if name != "labels"}
    if not (packing and packing.applies_to(model, batch)):
        logits = model(**inputs, use_cache=False).logits[:, -labels.shape[1] :].flatten(0, 1)
        return TokenLosses(_losses(logits[to_tensor(wanted, device)], targets), rows)
    if joined := join_rows(on_host, wanted, packing.longest_row, device):
        inputs, wanted = joined.inputs, joined.places[wanted]
    head = _OutputLayer(model, packing.backbone)
    hidden = head.inputs_for(inputs).flatten(0, 1).index_select(0, to_tensor(wanted, device))
    *early, last = zip(hidden.split(head.chunk), targets.split(head.chunk), strict=True)
    # The backward pass computes these chunks' logits again, so only one chunk's exist at a time.
    losses = [checkpoint(head.losses, *each, use_reentrant=False) for each in early]
    return TokenLosses(torch.cat([*losses, head.losses(*last)]), rows)


class _OutputLayer:
    """All that a model does after its backbone, such as scaling or capping the logits."""

    def __init__(self, model: nn.Module, backbone: str) -> None:
        self._model, self._pretrained = model, cast("PreTrainedModel", causal_model(model))
        self._backbone = self._pretrained.get_submodule(backbone)
        self.chunk = LEAST_CHUNK_TOKENS

    def inputs_for(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Returns the backbone's hidden states. The rest of this call sees one token."""
        forward, found = self._backbone.forward, list[Tensor]()

        def shortened(*args: object, **kwargs: object) -> Batch:
            output = forward(*args, **kwargs)
            self._output_type = type(output)
            found.append(output.last_hidden_state)
            return self._output_type(last_hidden_state=found[0][:1, :1].detach())

        with replaced_forwards({self._backbone: shortened}):
            words = self._model(**inputs, use_cache=False).logits.shape[-1]
        self.chunk = max(self.chunk, CHUNK_LOGITS // words)
        return found[0]

    def losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        output = self._output_type(last_hidden_state=hidden[None])
        with replaced_forwards({self._backbone: lambda *_, **__: output}):
            logits = self._pretrained(input_ids=torch.zeros_like(targets)[None]).logits
        return _losses(logits.squeeze(0), targets)


def settings_of(model: nn.Module) -> dict[str, object]:
    """Returns the switches and numbers by which a model of the library may change its loss."""
    pretrained = cast("PreTrainedModel", causal_model(model))
    named = vars(pretrained.config) | vars(pretrained) | {"training": None}
    numbers = {n: v for n, v in named.items() if isinstance(v, int | float) and n[0] != "_"}
    return numbers | {"has own loss": "_loss_function" in named}


def longest_joinable_row(pretrained: "PreTrainedModel") -> float:
    """Returns the limit that the model's settings put on joining, which no short batch can show."""
    config = pretrained.config.get_text_config().to_dict()
    if {*(config.get("layer_types") or ())} - {"full_attention", "sliding_attention"}:
        return 0
    named = (value for name, value in config.items() if name.endswith(("window", "window_size")))
    return min((value for value in named if type(value) is int and value > 0), default=math.inf)


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.float(), targets, reduction="none")  # in float32, as transformers


def _on_host(tensor: Tensor) -> np.ndarray:
    return (tensor.cpu() if (kept := host_copy(tensor)) is None else kept).numpy()


def _is_patched(model: nn.Module) -> bool:
    for layer in model.modules():
        hooks = (*layer._forward_hooks.values(), *layer._forward_pre_hooks.values())
        homes = (str(getattr(getattr(each, "func", each), "__module__", "")) for each in hooks)
        # On GPUs, transformers gives some layers the `forward` of a kernel from its hub.
        own = vars(layer).get("forward")
        is_kernel = hasattr(layer, "kernel_layer_name") and getattr(own, "__self__", None) is layer
        if (own and not is_kernel) or not all(home.startswith(HARMLESS_HOOKS) for home in homes):
            return True
    return False
