"""What `sft` and `dpo` share: the tokenizer, the data, the model, and generated answers."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ray_ddp.config import Option
from ray_ddp.data.chats.encoding import Encoder
from ray_ddp.data.chats.sets import read_sets
from ray_ddp.data.chats.tokenized import TokenizedSet, length_of, padded
from ray_ddp.data.labels import NO_LABEL
from ray_ddp.errors import InputError
from ray_ddp.integrations.causal.answers import (
    answer,
    context_of,
    own_stop_tokens,
    stop_tokens,
    text_of,
)
from ray_ddp.integrations.causal.tokens import causal_model
from ray_ddp.integrations.huggingface import quietly
from ray_ddp.loop.generation import SHOWN_ANSWERS
from ray_ddp.recipe import DataInfo, Recipe
from ray_ddp.utils.device import HALF_DTYPES

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

DEFAULT_LENGTH = 2048
DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
OPTIONS: dict[str, Option] = {
    "model": None,
    "lora_rank": 0,
    "lora_alpha": 0,  # twice the rank
    "max_length": 0,  # DEFAULT_LENGTH, or the model's limit
    "chat": False,
    "chat_template": None,
    "val_fraction": 0.05,
    "weight_decay": 0.0,
    "activation_checkpointing": False,
    "max_new_tokens": 64,
    "dtype": "float32",
    "launch_folder": None,  # in which relative paths are looked for too
}


def defaults(
    rates: tuple[float, float],
    model: str | None,
    lora_rank: int,
    lora_alpha: int,
    val_fraction: float,
    dtype: str,
    lr: float | None,
    use_gpu: bool,
) -> dict[str, Option]:
    """Refuses bad options, and returns the defaults that follow from them.

    `rates` are the learning rates without and with LoRA.
    """
    _require_libraries(lora_rank)
    mistakes = {
        "give --model the name or the folder of a causal language model.": not isinstance(
            model, str
        ),
        "--lora-rank must be at least 0.": lora_rank < 0,
        "--lora-alpha needs a --lora-rank.": bool(lora_alpha and not lora_rank),
        "--val-fraction must be at least 0 and below 1.": not 0 <= val_fraction < 1,
        f"--dtype must be one of {', '.join(DTYPES)}.": dtype not in DTYPES,
    }
    for message in (text for text, applies in mistakes.items() if applies):
        raise InputError(message)
    derived: dict[str, Option] = {"dtype": dtype, "launch_folder": str(Path.cwd())}
    # A frozen base keeps its stored type on a GPU. Most CPUs are far slower in half precision.
    if lora_rank and use_gpu and dtype == OPTIONS["dtype"]:
        derived["dtype"] = "auto"
    if lr is None:  # a derived recipe may state one
        derived["lr"] = rates[1] if lora_rank else rates[0]
    return derived


def _require_libraries(lora_rank: int) -> None:
    libraries = ["transformers", "peft"] if lora_rank else ["transformers"]
    if missing := [name for name in libraries if not importlib.util.find_spec(name)]:
        raise InputError(f"this recipe needs: pip install {' '.join(missing)}")


def _source(name: str, launch_folder: str | None) -> str:
    """Returns the absolute path of a file or a folder, and a model's name as it is."""
    paths = (Path(start, Path(name).expanduser()) for start in (launch_folder or ".", "."))
    return next((str(path.absolute()) for path in paths if path.exists()), name)


@contextlib.contextmanager
def _loading(what: str, source: str) -> Iterator[None]:
    try:
        with quietly(hides_warnings=False):
            yield
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(
            f"cannot load {what} from {source}: {cause} Check the name and the network, or give "
            "a folder that save_pretrained wrote and that every node has."
        ) from None


def tokenizer_of(model: str, launch_folder: str | None) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    with _loading("a tokenizer", source := _source(model, launch_folder)):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # transformers has made it up
        raise InputError(f"{source} has no tokenizer. Save one there with save_pretrained.")
    return tokenizer


def trained_tokenizer(
    info: DataInfo, model: str, launch_folder: str | None
) -> "PreTrainedTokenizerBase":
    """Returns the tokenizer with the run's chat template, whatever has become of its source."""
    tokenizer = tokenizer_of(model, launch_folder)
    own = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    if info.chat_template not in ("", own):
        tokenizer.chat_template = info.chat_template
    return tokenizer


def _template_of(name: str, launch_folder: str | None) -> str:
    path = Path(_source(name, launch_folder))
    if not (path.is_file() or path.suffix == ".jinja"):
        return tokenizer_of(name, launch_folder).chat_template
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"cannot read --chat-template as UTF-8 text: {error}. Put the file there. A run that "
            "has begun has a copy of it, as `chat_template` under `info` in its config.json."
        ) from None


def data(
    pairs: bool,
    path: Path | str | None,
    model: str,
    max_length: int,
    chat: bool,
    chat_template: str | None,
    val_fraction: float,
    launch_folder: str | None,
    stored_info: DataInfo | None = None,  # of the run that is evaluated
) -> list[TokenizedSet | None]:
    from transformers import AutoConfig

    if path is None:
        raise InputError("this recipe needs --data: a file of JSON Lines, JSON, CSV or Parquet.")
    if Path(source := _source(model, launch_folder), "adapter_config.json").exists():
        raise InputError(f"{source} is an adapter. Give a whole model, as export --merge writes.")
    with _loading("a model", source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise InputError(f"{source} has an encoder. This recipe takes a causal language model.")
    if not 0 <= max_length <= (most := context_of(config)):
        raise InputError(f"{source} takes up to {most:,} tokens. Give a --max-length within that.")
    info = stored_info or DataInfo()
    tokenizer = trained_tokenizer(info, model, launch_folder)
    if chat_template and not info.chat_template:
        tokenizer.chat_template = _template_of(chat_template, launch_folder)
    encoder = Encoder(tokenizer, max_length or min(DEFAULT_LENGTH, most))
    return read_sets(path, encoder, pairs, chat, val_fraction)


def network(
    info: DataInfo,
    model: str,
    lora_rank: int,
    lora_alpha: int,
    dtype: str,
    activation_checkpointing: bool,
    launch_folder: str | None,
) -> nn.Module:
    _require_libraries(lora_rank)
    from transformers import AutoModelForCausalLM

    with _loading("a causal language model", source := _source(model, launch_folder)):
        # Kernels from the hub are code too, and not every node may reach them.
        base = AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, trust_remote_code=False, use_kernels=False
        )
    if not _predicts_next_token(base):
        raise InputError(
            f"{source} sees later tokens, or its loss is not that of the next token. This recipe "
            "takes a causal language model."
        )
    if info.chat_template:  # a base model has learnt to stop only at the end of a text
        tokenizer = trained_tokenizer(info, model, launch_folder)
        end = Encoder(tokenizer, DEFAULT_LENGTH).end_of_turn
        if end is not None and end not in own_stop_tokens(base):
            stops = stop_tokens(base, tokenizer)
            base.generation_config.eos_token_id = list(dict.fromkeys([end, *stops]))
    try:
        if activation_checkpointing:
            base.activation_checkpointing_enable({"use_reentrant": False})
        if not lora_rank:
            return base
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(
            task_type="CAUSAL_LM", r=lora_rank, lora_alpha=lora_alpha or 2 * lora_rank,
            target_modules="all-linear",
        )  # fmt: skip
        with quietly(hides_warnings=True):
            return get_peft_model(base, config)
    except ValueError as error:
        raise InputError(
            f"{source} does not take these options ({error}). Drop --lora-rank or "
            "--activation-checkpointing."
        ) from None


@torch.no_grad()
def _predicts_next_token(base: nn.Module) -> bool:
    """Is false for encoders, and for the decoders of seq2seq models, which load as causal too."""
    ids = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]])
    with quietly(hides_warnings=True):
        output = base(input_ids=ids, labels=ids, use_cache=False)
    logits = output.logits.float()
    earlier, last = (logits[0] - logits[1]).abs().amax(1).split(3)
    shifted = cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:])
    unshifted = cross_entropy(logits.transpose(1, 2), ids)
    is_shifted = not output.loss.float().isclose(unshifted) or unshifted.isclose(shifted)
    rounding = 0.3 if base.dtype in HALF_DTYPES else 1e-3
    return bool(is_shifted and earlier.max() <= rounding * last)


def optimizer(parameters: list[Tensor], lr: float, weight_decay: float) -> torch.optim.Optimizer:
    if not weight_decay:
        return torch.optim.AdamW(parameters, lr, weight_decay=0.0)
    matrices = {"params": [p for p in parameters if p.ndim > 1], "weight_decay": weight_decay}
    others = {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0}
    return torch.optim.AdamW([each for each in (matrices, others) if each["params"]], lr)


_kept_tokenizer = functools.lru_cache(1)(tokenizer_of)


def generate(
    step: int,
    trained: nn.Module,
    batch: Mapping[str, Tensor],
    model: str,
    launch_folder: str | None,
    max_new_tokens: int,
) -> tuple[list[str], list[str], list[str]]:
    """Answers what comes before the last answer of each `step`-th row, or half of a plain text."""
    tokenizer = _kept_tokenizer(model, launch_folder)
    prompts, references = [], []
    stops = stop_tokens(cast("PreTrainedModel", causal_model(trained)), tokenizer)
    for ids, labels in zip(*(batch[n][::step].cpu() for n in ("input_ids", "labels")), strict=True):
        stop = 1 + int((labels != NO_LABEL).nonzero()[-1])
        start = 1 + int((labels[:stop] == NO_LABEL).nonzero()[-1])
        start = start if start > 1 else max(1, stop // 2)
        prompts.append(ids[:start])
        references.append(text_of(ids[start:stop].tolist(), tokenizer, stops))
    answers = answer(trained, tokenizer, prompts, max_new_tokens)
    return answers, references, [cast(str, tokenizer.decode(each)) for each in prompts]


def exact_match(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Gives no score for the few answers that are only there to be shown."""
    right = [a.strip() == b.strip() for a, b in zip(answers, references, strict=True)]
    return {"exact_match": sum(right) / len(right)} if len(right) > SHOWN_ANSWERS else {}


def is_language_recipe(recipe: Recipe) -> bool:
    """Tells whether it is `sft` or `dpo`, or a changed copy of one."""
    return OPTIONS.keys() <= recipe.options.keys()


base_recipe = Recipe(
    data=functools.partial(data, False),
    model=network,
    optimizer=optimizer,
    collate=padded,
    length=length_of,
    generate=functools.partial(generate, 1),
    score=exact_match,
    generate_samples=SHOWN_ANSWERS,
    batch_size=16,
    schedule="linear",
    warmup_steps=0.03,
    clip_grad_norm=1.0,
    precision="mixed",
    options=OPTIONS,
)
