"""What a launch runs in place of a recipe, and the settings that it takes."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ray_ddp.config import SETTINGS, Config, ResolvedConfig, flag
from ray_ddp.errors import InputError, suggestion
from ray_ddp.utils.redaction import REDACTED, add_secret, redacted_command

OWN_SETTINGS = (
    "data", "epochs", "steps", "eval_every", "batch_size", "lr", "schedule", "warmup_steps",
    "early_stop_patience", "clip_grad_norm", "ema", "precision", "loader_workers",
    "generate_samples",
)  # fmt: skip
RECIPES_ONLY = ("sync", "reproducible", "sync_batchnorm", "profile")


@dataclass(frozen=True)
class Script:
    """A file with its arguments, or a function. With both, the function waits for the file."""

    file: Path | None = None
    arguments: Sequence[str] = ()
    function: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        for word, shown in zip(self.arguments, redacted_command(self.arguments), strict=True):
            if shown.rpartition("=")[2] == REDACTED:
                add_secret(word[len(shown) - len(REDACTED) :])

    @classmethod
    def at(cls, where: str, arguments: Sequence[str] = ()) -> "Script":
        path = Path(where).expanduser().absolute()
        if not (path.is_file() and path.suffix == ".py"):
            hint = suggestion(path.name, (file.name for file in path.parent.glob("*.py")))
            raise InputError(f"the script {path} is not a Python file that exists.{hint}")
        return cls(path, tuple(arguments))

    @property
    def is_running(self) -> bool:
        """Whether the user has started it, and it has then called `start`."""
        return bool(self.file and self.function)


def resolve_for_script(config: Config) -> ResolvedConfig:
    """Raises InputError for a setting that a script would ignore."""
    given = [n for n in (*OWN_SETTINGS, *RECIPES_ONLY) if getattr(config, n) != SETTINGS[n].default]
    for name in (*config.options, *given):
        if name in RECIPES_ONLY:
            raise InputError(f"{flag(name)} is for recipes, and not for your own loop. Drop it.")
        hint = suggestion(name, set(SETTINGS) - {name, *OWN_SETTINGS}, "--").replace("_", "-")
        raise InputError(
            f"{flag(name)} is not a setting of a run with your own loop.{hint} A script's own "
            f"arguments follow two dashes: --script train.py -- {flag(name)} ..."
        )
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    values["precision"] = "auto"
    return ResolvedConfig(**values)
