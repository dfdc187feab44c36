"""The settings of a run. Flags, YAML and Python keywords all fill this one class."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeAlias

from ray_ddp.errors import InputError, suggestion
from ray_ddp.utils.parsers import Parser, boolean, fraction, one_of, positive, real, text, whole
from ray_ddp.utils.redaction import REDACTED, add_secrets

MAX_WORKERS = 4096
MAX_NAME_BYTES = 200
SCHEDULES = ("constant", "cosine", "linear", "step")
EXACT_STRATEGIES = ("auto", "buckets", "ddp", "all-reduce", "gather-scatter", "shared-memory")
FULL_PRECISIONS = ("auto", "fp32", "tf32")  # which differ only in how a GPU rounds products
INEXACT_STRATEGIES = ("fp16", "powersgd", "none")

Option: TypeAlias = bool | int | float | str | None  # the value of a recipe's own option


def worker_range(value: object) -> tuple[int, int]:
    expected = f"N or MIN:MAX, between 1 and {MAX_WORKERS}"
    parts = value.split(":") if isinstance(value, str) else value
    try:
        counts = [whole(1)(n) for n in (parts if isinstance(parts, list | tuple) else [parts])]
    except ValueError:
        raise ValueError(expected) from None
    if len(counts) not in (1, 2) or not counts[0] <= counts[-1] <= MAX_WORKERS:
        raise ValueError(expected)
    return counts[0], counts[-1]


def tracker_names(value: object) -> tuple[str, ...]:
    words = value if isinstance(value, list | tuple) else str(value).split(",")
    names = {str(word).strip().lower() for word in words}
    if names != {"none"} and not names <= {"mlflow", "wandb"}:
        raise ValueError("mlflow, wandb, mlflow,wandb or none (TensorBoard is always written)")
    return tuple(sorted(names - {"none"}))


def steps_or_share(value: object) -> float:
    with contextlib.suppress(ValueError):
        return whole(0)(value)
    with contextlib.suppress(ValueError):
        return fraction(value)
    raise ValueError("a whole number of at least 0, or a share of the run such as 0.03")


def not_negative(value: object) -> float:
    if (number := real(value)) < 0:
        raise ValueError("a number above 0, or 0 for none")
    return number


def folder_name(value: object) -> str:
    name = text(value)
    try:
        too_long = len(os.fsencode(name)) > MAX_NAME_BYTES
    except UnicodeEncodeError:
        raise ValueError("plain ASCII unless the locale is UTF-8") from None
    if too_long or name in (".", "..") or set(name) & set("/\\?#") or min(name) < " ":
        raise ValueError(f"a folder name of at most {MAX_NAME_BYTES} bytes, without / \\ ? or #")
    return name


def storage_or_default(given: str | None) -> str:
    return given or os.environ.get("RAY_DDP_STORAGE") or "runs"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_value(name: str, parse: Parser, value: object) -> Any:
    try:
        return parse(value)
    except ValueError as expected:
        raise InputError(f"{flag(name)} must be {expected}, not {value!r}.") from None


def setting(group: str, default: object, parse: Parser, metavar: str, help: str) -> Any:
    """Returns a dataclass's field that is also a flag."""
    return field(
        default=default, metadata={"group": group, "parse": parse, "metavar": metavar, "help": help}
    )


def _switch(group: str, help: str) -> Any:
    return setting(group, False, boolean, "", help)


WHAT, WHERE, RUN, SPEED = "what to train", "resources", "the run", "speed and precision"
MEMORY, DATA = "memory", "reading data"
STORAGE, REPORT = "storage and recovery", "reporting"


@dataclass(frozen=True)
class TrialInfo:
    """What a run knows of the sweep, or of the user's Tuner, that it is a trial of."""

    values: Mapping[str, Option] = field(default_factory=dict)  # the searched ones
    labels: tuple[str, ...] = ()  # tell its files from other trials': its own, then its parents'
    at_once: int = 1  # trials, each with as many workers at most
    node: str | None = None  # the resource of the node whose CPUs Tune has given to it
    tuner: str = ""  # tells a user's Tuner from others that store their runs in the same folder


@dataclass(frozen=True)
class Config:
    """The settings as given. None means that the recipe, the stored run or the launcher decides."""

    recipe: str = setting(
        WHAT, "digits", text, "RECIPE",
        "digits, mnist-mlp, mnist-cnn, cifar10-vgg11, images, sft, dpo, file.py[:attr] or "
        "module[:attr]",
    )  # fmt: skip
    script: str | None = setting(
        WHAT, None, text, "FILE.py", "your own loop, in place of a recipe; its arguments follow --"
    )
    data: str | None = setting(
        WHAT, None, text, "PATH", "where the recipe's data is, or is downloaded to"
    )
    init_from: str | None = setting(
        WHAT, None, text, "PATH", "start from another run's best weights, or a state_dict file"
    )
    fork_from: str | None = setting(
        WHAT, None, text, "PATH", "go on from another run or its checkpoint, with other settings"
    )

    num_workers: tuple[int, int] | None = setting(
        WHERE, None, worker_range, "N|MIN:MAX", "ranks; a range is elastic (default: 1)"
    )
    use_gpu: bool = _switch(WHERE, "give each worker one GPU")
    cpus_per_worker: float | None = setting(
        WHERE, None, positive, "N", "CPUs and threads of a worker (default: an even share)"
    )
    backend: str | None = setting(
        WHERE, None, one_of("gloo", "nccl"), "gloo|nccl", "default: nccl on GPUs, else gloo"
    )
    address: str | None = setting(
        WHERE, None, text, "HOST:PORT", "join this Ray cluster, or 'auto' (default: $RAY_ADDRESS)"
    )
    launcher: str | None = setting(
        WHERE, None, one_of("ray", "torchrun", "inline"), "ray|torchrun|inline",
        "default: ray, or torchrun when RANK and WORLD_SIZE are set",
    )  # fmt: skip

    epochs: int | None = setting(RUN, None, whole(1), "N", "default: the recipe's")
    steps: int | None = setting(
        RUN, None, whole(1), "N", "the length of the run and its schedule, in place of --epochs"
    )
    eval_every: int | None = setting(
        RUN, None, whole(1), "STEPS", "evaluate and save this often (default: each epoch)"
    )
    batch_size: int | None = setting(
        RUN, None, whole(1), "N", "samples a step, over all workers (default: the recipe's)"
    )
    micro_batch_size: int | None = setting(
        RUN, None, whole(1), "N", "most samples in one forward pass (default: batch / workers)"
    )
    lr: float | None = setting(
        RUN, None, positive, "X", "peak learning rate (default: the recipe's)"
    )
    schedule: str | None = setting(
        RUN, None, one_of(*SCHEDULES), "|".join(SCHEDULES),
        "how the learning rate decays (default: the recipe's)",
    )  # fmt: skip
    warmup_steps: float | None = setting(
        RUN, None, steps_or_share, "N",
        "steps of linear warm-up, or below 1 their share of the run (default: the recipe's)",
    )  # fmt: skip
    seed: int | None = setting(
        RUN, None, whole(0), "N", "decides weights, order and dropout (default: the recipe's)"
    )
    max_steps: int | None = setting(
        RUN, None, whole(1), "N", "stop, evaluate and save at this step; the schedule is unchanged"
    )
    early_stop_patience: int | None = setting(
        RUN, None, whole(1), "N", "stop after this many evaluations without a better score"
    )
    clip_grad_norm: float | None = setting(
        RUN, None, not_negative, "X", "largest gradient norm; 0 for none (default: the recipe's)"
    )
    ema: float | None = setting(
        RUN, None, fraction, "DECAY", "score and save a moving average of the weights"
    )
    generate_samples: int | None = setting(
        RUN, None, whole(0), "N",
        "of each validation set, for the recipe's `generate` (default: the recipe's, or all)",
    )  # fmt: skip

    sync: str = setting(
        SPEED, "auto", one_of(*EXACT_STRATEGIES, *INEXACT_STRATEGIES), "STRATEGY",
        f"how gradients are averaged. Exact: {', '.join(EXACT_STRATEGIES)}. "
        "Compressed: fp16, powersgd. For measuring only: none",
    )  # fmt: skip
    precision: str | None = setting(
        SPEED, None, one_of(*FULL_PRECISIONS, "bf16", "fp16", "mixed", "native"),
        "auto|fp32|tf32|bf16|fp16|mixed|native",
        "fp16 scales the loss, mixed is bf16 on GPUs that have it and else auto, and native trains "
        "half-precision weights as they are (default: the recipe's, or auto, which has float32 "
        "weights and leaves torch's TF32 switches alone)",
    )  # fmt: skip
    compile: bool = _switch(SPEED, "make the forward pass, loss and backward pass one graph")
    deterministic: bool = _switch(SPEED, "use only repeatable kernels (matters on GPUs)")
    reproducible: bool = _switch(SPEED, "the same bits on any number of workers")
    sync_batchnorm: bool = _switch(
        SPEED, "with --micro-batch-size, share BatchNorm's statistics between the workers' passes"
    )
    allow_inexact: bool = _switch(
        SPEED, "go on where a run would be refused as inexact, or take the fastest way unchecked"
    )

    shard: str = setting(
        MEMORY, "none", one_of("none", "optimizer", "full"), "none|optimizer|full",
        "split the optimizer's state over the workers, or the model too",
    )  # fmt: skip

    cache_limit: float = setting(
        DATA, 10.0, positive, "GB", "of a node's disk, for shards that are fetched from S3"
    )
    gpu_data_fraction: float = setting(
        DATA, 0.25, fraction, "X", "of a GPU's free memory, for data sets held as arrays; 0: none"
    )
    loader_workers: int = setting(
        DATA, 0, whole(0), "N", "loader processes a worker, for ordinary Datasets"
    )

    storage_path: str | None = setting(
        STORAGE, None, text, "PATH", "a folder or s3:// address (default: $RAY_DDP_STORAGE or runs)"
    )
    name: str | None = setting(
        STORAGE, None, folder_name, "NAME", "the run's folder; the same name resumes"
    )
    checkpoint_every: int | None = setting(
        STORAGE, None, whole(1), "STEPS", "besides each evaluation and every --checkpoint-minutes"
    )
    checkpoint_minutes: float = setting(STORAGE, 5.0, positive, "X", "most time between saves")
    keep_checkpoints: int = setting(STORAGE, 3, whole(1), "N", "newest ones kept, plus the best")
    max_failures: int = setting(
        STORAGE, 3, whole(-1), "N", "restarts after lost workers; -1 for no limit"
    )
    timeout: float = setting(
        STORAGE, 300.0, positive, "SECONDS", "a worker silent or stuck this long counts as lost"
    )
    start_timeout: float | None = setting(
        STORAGE, None, positive, "SECONDS",
        "wait for a cluster's workers (default: 900 with an autoscaler, else 60)",
    )  # fmt: skip
    storage_timeout: float = setting(
        STORAGE, 60.0, positive, "SECONDS", "retry a full disk or absent storage this long"
    )

    log_every: int | None = setting(
        REPORT, None, whole(1), "STEPS", "default: 10 to 200, by the length of an epoch"
    )
    report_to: tuple[str, ...] | None = setting(
        REPORT, None, tracker_names, "mlflow,wandb", "trackers that also get settings and metrics"
    )
    profile: bool = _switch(REPORT, "write a torch profiler trace for each rank")
    verbose: bool = _switch(REPORT, "show Ray's own output")

    options: Mapping[str, Option] = field(default_factory=dict)  # the recipe's own
    timing_only: bool = False  # for ray_ddp.bench: no validation and no checkpoints
    turned_off: frozenset[str] = frozenset()  # the switches that were given as false
    halved_size: int | None = None  # of a micro-batch, after this launch ran out of memory
    trial: TrialInfo | None = None  # if set, the run awaits a verdict after each evaluation

    def __post_init__(self) -> None:
        for name, each in SETTINGS.items():
            value = getattr(self, name)
            parse = each.metadata["parse"]
            value = each.default if value is None else parse_value(name, parse, value)
            object.__setattr__(self, name, value)
        for conflict, message in self._conflicts():
            if conflict:
                raise InputError(message)

    def _conflicts(self) -> list[tuple[object, str]]:
        least, most = self.workers
        return [
            (
                self.script and self.recipe not in ("digits", self.script),
                "a run has a --script or a --recipe. Drop one of them.",
            ),
            (self.backend == "nccl" and not self.use_gpu, "--backend nccl needs --use-gpu."),
            (
                self.sync == "shared-memory" and self.use_gpu,
                "--sync shared-memory is for CPU workers. Use --sync auto with --use-gpu.",
            ),
            (
                self.sync == "powersgd" and self.precision == "fp16",
                "--sync powersgd cannot skip an overflowed step. Use --precision bf16 or fp32.",
            ),
            (
                self.reproducible and (self.sync != "auto" or self.sync_batchnorm),
                "--reproducible sums in an order of its own. Drop --sync and --sync-batchnorm.",
            ),
            (
                self.shard == "full" and (self.sync != "auto" or self.reproducible or self.compile),
                "--shard full sums and gathers by itself, layer by layer. Drop --sync, "
                "--reproducible and --compile, or use --shard optimizer.",
            ),
            (
                self.shard == "optimizer" and self.sync == "none",
                "--shard optimizer needs summed gradients. Drop --sync none.",
            ),
            (
                self.launcher == "inline" and most > 1,
                "--launcher inline runs one worker. Drop --num-workers, or use --launcher ray.",
            ),
            (
                self.launcher == "torchrun" and least != most,
                "--num-workers MIN:MAX needs --launcher ray.",
            ),
            (
                self.address and self.launcher in ("inline", "torchrun"),
                "--address needs --launcher ray.",
            ),
            (
                self.cpus_per_worker and self.cpus_per_worker < 0.001,
                "--cpus-per-worker must be at least 0.001.",
            ),
        ]

    @property
    def workers(self) -> tuple[int, int]:
        return self.num_workers or (1, 1)

    @property
    def chosen_launcher(self) -> str:
        """The one that is asked for, or else the one that suits how this process was started."""
        is_rank = "RANK" in os.environ and "WORLD_SIZE" in os.environ
        return self.launcher or ("torchrun" if is_rank else "ray")

    @property
    def cluster_address(self) -> str | None:
        """The running Ray cluster to join, if there is one."""
        address = self.address or os.environ.get("RAY_ADDRESS")
        return None if address in ("", "local") else address

    @property
    def is_elastic(self) -> bool:
        return self.workers[0] < self.workers[1]

    @property
    def uses_nccl(self) -> bool:
        return self.use_gpu and self.backend != "gloo"

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Config":
        """Parses settings. Other names are taken for the recipe's options, and checked later."""
        given = {name.replace("-", "_"): value for name, value in settings.items()}
        explicit = option_values(given.pop("option", None))
        options = {name: given.pop(name) for name in list(given) if name not in SETTINGS}
        options.update(explicit)
        for values in (given, options):
            add_secrets(values)
            for name, value in values.items():
                if isinstance(value, str) and (value == REDACTED or f"{REDACTED}@" in value):
                    raise InputError(
                        f"{flag(name)} has {REDACTED} in the place of a secret. Give it."
                    )
        config = cls(**given, options=options)
        off = (name for name in given if given[name] is not None and getattr(config, name) is False)
        return replace(config, turned_off=frozenset(off))


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig(Config):
    """The settings once the recipe's defaults and the launcher's choices are filled in."""

    launcher: str
    epochs: int
    batch_size: int
    lr: float
    warmup_steps: float
    seed: int
    precision: str
    storage_path: str
    name: str
    resumes: bool = False  # whether the folder has a checkpoint
    legacy_splits: bool = False  # whether the run began before images were split by content
    precision_was_given: bool = True
    given_options: frozenset[str] = frozenset()
    derived_options: frozenset[str] = frozenset()  # that the recipe's `defaults` has chosen
    scheduler_interval: str | None = None  # the recipe's, or else the stored run's


SETTINGS = {each.name: each for each in fields(Config) if each.metadata}


def option_name(name: str) -> str:
    """Returns the name that tells a recipe's option from a setting, as in `--option steps`."""
    return f"option {name}" if name in (*SETTINGS, "config", "help", "option") else name


def named_options(options: Mapping[str, Option]) -> dict[str, Option]:
    """Returns the options under names that can be listed beside the settings'."""
    return {option_name(name): value for name, value in options.items()}


def option_values(given: object) -> dict[str, object]:
    """Parses `option`: a mapping, or one or several texts of the form NAME=VALUE."""
    if isinstance(given, Mapping):
        return {str(name).replace("-", "_"): value for name, value in given.items()}
    pairs = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if not all(isinstance(pair, str) and pair.find("=") > 0 for pair in pairs):
        raise InputError("--option must be NAME=VALUE, or in Python and YAML a mapping.")
    return option_values(dict(str(pair).split("=", 1) for pair in pairs))


def parse_options(given: Mapping[str, object], defaults: Mapping[str, Option]) -> dict[str, Option]:
    """Returns a recipe's options: its defaults, overridden by values parsed to their types."""
    parsers: dict[type, Parser] = {bool: boolean, int: whole(), float: real, str: text}
    options = dict(defaults)
    for name, value in given.items():
        if name not in defaults and isinstance(defaults.get(name.removeprefix("no_")), bool):
            options[name.removeprefix("no_")] = not parse_value(name, boolean, value)
        elif name not in defaults and option_name(name) != name:
            raise InputError(f"the recipe has no option {name!r}. The setting is {flag(name)}.")
        elif name not in defaults:
            known = [known.replace("_", "-") for known in (*SETTINGS, *defaults, "config")]
            hint = suggestion(name.replace("_", "-"), known, "--") or " See --help."
            raise InputError(f"unknown setting {flag(name)}.{hint}")
        elif value is not None:
            parse = parsers.get(type(defaults[name]), _plain)
            options[name] = parse_value(option_name(name), parse, value)
    return options


def _plain(value: object) -> Option:
    return value if isinstance(value, bool | int | float) else text(value)
