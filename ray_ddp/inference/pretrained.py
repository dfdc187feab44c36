"""Exports a transformers or peft model with `save_pretrained`, and checks it by loading it back."""

import contextlib
import importlib.util
import json
import logging
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from ray_ddp.checkpoint.serialization import tensors_in
from ray_ddp.checkpoint.weights import Weights, differing
from ray_ddp.data.seeding import preserved_generators, seed_all
from ray_ddp.errors import InputError, TrainingError, refuse_inexact
from ray_ddp.inference.exporting import TOLERANCE
from ray_ddp.inference.saved import SavedRun
from ray_ddp.inference.tokenizers import save_tokenizer
from ray_ddp.integrations.causal.answers import own_stop_tokens
from ray_ddp.integrations.causal.losses import WithReference
from ray_ddp.integrations.huggingface import quietly
from ray_ddp.utils.device import HALF_DTYPES
from ray_ddp.utils.wording import some_of

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

BASE, ADAPTER_CONFIG = "base", "adapter_config.json"
UNUSED = ".original_module."  # peft's name for a layer that a trained copy stands in for
PROMPT_ENCODER = "prompt_encoder."  # of which peft stores the output, and not the weights


@dataclass
class Exported:
    model: str  # what was written, in words
    tokenizer: str | None  # where it is from


def export_pretrained(
    run: SavedRun,
    staging: Path,
    final: str,
    tokenizer: str | None,
    merge: bool,
    allow_inexact: bool,
) -> Exported:
    """Fills the empty `staging` with what is to be at `final`. The run's model is then spent.

    Raises InputError if the run has no such model, and TrainingError if it loads back as another.
    """
    if not importlib.util.find_spec("transformers"):
        raise InputError("--format hf needs: pip install transformers")
    from transformers import PreTrainedModel

    model = run.model.policy if isinstance(run.model, WithReference) else run.model
    found = _find(model, allow_inexact)
    adapted = None if isinstance(found, PreTrainedModel) else cast("PeftModel", found)
    base = cast("PreTrainedModel", adapted.get_base_model() if adapted else found)
    if not isinstance(base, PreTrainedModel):
        raise InputError(
            f"the peft adapter is on a {type(base).__name__}, which is no transformers model, so "
            "from_pretrained has no base for it. Use --format safetensors."
        )
    sources = {Path(final).resolve(), Path(final, BASE).resolve()}
    if base.name_or_path and Path(base.name_or_path).resolve() in sources:
        raise InputError(f"{final} holds the run's base model. Choose another --output.")
    _name_labels(base, run.info.classes)
    exported = Exported(type(base).__name__, None)
    with preserved_generators(), quietly(hides_warnings=True):
        # Not the run's seed, or weights that the folder lacks would be drawn the same again.
        seed_all("export check")
        exported.tokenizer = save_tokenizer(run, base, tokenizer, staging, allow_inexact)
        if adapted and merge:
            found = base = _merged(adapted, base)
            exported.model += ", with the adapter merged"
        reference = _Reference(found, base)
        if adapted and not merge:
            exported.model = _save_adapter(adapted, base, reference, staging, final)
        else:
            base.save_pretrained(staging)
            _require(reference.fault_of(type(base), str(staging)))
    return exported


def _find(model: nn.Module, allow_inexact: bool) -> nn.Module:
    """Returns the one transformers or peft model in `model` that has all its trained weights."""
    from transformers import PreTrainedModel

    peft = sys.modules.get("peft")  # a model of its kind has imported it
    kinds = (PreTrainedModel, peft.PeftModel) if peft else (PreTrainedModel,)
    found = {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}
    if not found:
        raise InputError(
            f"--format hf needs a transformers or peft model, and this run's "
            f"{type(model).__name__} holds none. --format safetensors takes any model."
        )
    # Of equals the first, which is the outermost.
    name, chosen = max(found.items(), key=lambda each: _trainable(each[1]))
    inside = {id(each) for each in (*chosen.parameters(), *chosen.buffers())}
    outside = {
        key: value
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and id(value) not in inside
    }
    what = f"{name} (a {type(chosen).__name__})"
    if trained := [key for key, value in outside.items() if value.requires_grad]:
        raise InputError(
            f"the run has trained weights outside {what}, which --format hf would lose: "
            f"{some_of(trained)}. Use --format safetensors, or for that part alone call "
            "save_pretrained on it in ray_ddp.load_model(RUN)."
        )
    if outside:
        refuse_inexact(
            allow_inexact,
            f"--format hf would export only {what}, without {some_of(outside)}. Use --format "
            "safetensors.",
        )
    if name:
        logger.warning("Note: %s is exported, without the forward of the Module around it.", what)
    return chosen


def _trainable(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters() if each.requires_grad)


def _name_labels(model: "PreTrainedModel", classes: Sequence[str]) -> None:
    unnamed = {number: f"LABEL_{number}" for number in range(len(classes))}
    if classes and model.config.id2label == unnamed:
        model.config.id2label = dict(enumerate(classes))
        model.config.label2id = {name: number for number, name in enumerate(classes)}


class _Reference:
    """The run's model, as what was written must give it back."""

    def __init__(self, model: nn.Module, base: "PreTrainedModel") -> None:
        self._state = _weights(model, getattr(model, "active_adapter", None))
        self._inputs, self._outputs = base.dummy_inputs, None
        self._stops = set(own_stop_tokens(base))
        # Only a model of text takes these inputs. They show settings that the weights do not.
        with contextlib.suppress(Exception):
            self._outputs = self._run(model)

    def fault_of(
        self, kind: type["PreTrainedModel"], source: str, adapter: Path | None = None
    ) -> str | None:
        """Loads a model as a user would, and returns how it differs, if it does."""
        try:
            model: nn.Module = kind.from_pretrained(source)
            if adapter and self._stops - set(own_stop_tokens(model)):
                return "gives a model that does not stop at the run's end token"
            if adapter:
                from peft import PeftModel

                model = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
            if wrong := differing(self._state, _weights(model, "default")):
                return f"gives other weights ({some_of(wrong)})"
            return "gives other outputs" if self.gives_other_outputs(model.eval()) else None
        except Exception as error:  # these libraries raise many kinds
            cause = str(error).strip().partition("\n")[0]
            return f"fails ({type(error).__name__}: {cause})"

    def gives_other_outputs(self, model: nn.Module) -> bool:
        if self._outputs is None:
            return False
        for expected, given in zip(self._outputs, self._run(model), strict=True):
            allowed = max(TOLERANCE, 8 * torch.finfo(expected.dtype).eps)
            largest = max(1, expected.nan_to_num(0, 0, 0).abs().max().item())
            if not torch.allclose(given.to(expected), expected, 0, allowed * largest, True):
                return True
        return False

    @torch.no_grad()
    def _run(self, model: nn.Module) -> list[Tensor]:
        seed_all("export check", "forward")
        outputs = model(**self._inputs)
        values = list(outputs.values() if isinstance(outputs, dict) else outputs)
        return [each for each in tensors_in(values) if each.is_floating_point()][:1]


def _weights(model: nn.Module, adapter: object) -> Weights:
    """Returns the weights that count, as if the adapter had the default name."""
    return {
        f"{name}.".replace(f".{adapter}.", ".default.")[:-1]: value
        for name, value in model.state_dict().items()
        if UNUSED not in name and not name.startswith(PROMPT_ENCODER)
    }


def _require(fault: str | None) -> None:
    if fault:
        raise TrainingError(
            f"from_pretrained on the exported model {fault}, so nothing was written. "
            "--format safetensors writes the weights as they are."
        )


def _merged(model: "PeftModel", base: "PreTrainedModel") -> "PreTrainedModel":
    """Returns the base with the adapter in its weights, which become float32 if they were less."""
    if model.active_peft_config.is_prompt_learning:
        raise InputError("a learnt prompt cannot be merged into the weights. Drop --merge.")
    if base.dtype in HALF_DTYPES:  # in which most of a small update would round to nothing
        model.float()
    before = _Reference(model, base)
    merged = model.merge_and_unload(safe_merge=True)
    if before.gives_other_outputs(merged):
        raise TrainingError("the merged model gives other outputs than the run's. Drop --merge.")
    return merged


def _save_adapter(
    model: "PeftModel", base: "PreTrainedModel", reference: _Reference, staging: Path, final: str
) -> str:
    """Writes the adapter, and its base too unless `from_pretrained` finds the very same."""
    if len(model.peft_config) != 1:
        raise InputError(
            f"the model has several adapters ({some_of(model.peft_config)}), and from_pretrained "
            "loads one. Use --format safetensors, or save_pretrained on ray_ddp.load_model(RUN)."
        )
    ((name, config),) = model.peft_config.items()
    kind, source = type(base), config.base_model_name_or_path
    model.save_pretrained(str(staging))
    if name != "default":  # which peft puts in a subfolder
        shutil.copytree(staging / name, staging, dirs_exist_ok=True)
        shutil.rmtree(staging / name)
    fault = reference.fault_of(kind, source, staging) if source else "has no name to load it by"
    if fault is None:
        return f"an adapter for {source} ({kind.__name__})"

    if isinstance(getattr(config, "init_lora_weights", None), str):
        _edit(staging, init_lora_weights=True)  # PiSSA and its like would change the base again
    plain = base if config.is_prompt_learning else model.unload()
    plain.save_pretrained(staging / BASE)
    _require(reference.fault_of(kind, str(staging / BASE), staging))
    _edit(staging, base_model_name_or_path=f"{final}/{BASE}", revision=None)
    logger.warning(
        "Note: the adapter alone is not the run's model: on its base, from_pretrained %s. So the "
        "base is written too, and %s names it as %s/%s. Change that if the folder moves.",
        *(fault, ADAPTER_CONFIG, final, BASE),
    )
    return f"an adapter, and its {kind.__name__} in {BASE}/"


def _edit(staging: Path, **values: object) -> None:
    file = staging / ADAPTER_CONFIG
    file.write_text(json.dumps(json.loads(file.read_text()) | values, indent=2, sort_keys=True))
