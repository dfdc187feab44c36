"""The settings that a sweep has besides those of its runs. It imports nothing slow."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from ray_ddp.config import parse_value, setting
from ray_ddp.errors import InputError
from ray_ddp.utils.parsers import one_of, text, whole

SWEEP = "the sweep"
MAX_TRIALS, SAMPLED_TRIALS = 1000, 16
SEARCH_FORM = "NAME=A,B,C for a list, or NAME=LOW:HIGH for a range"


def metric_rule(value: object) -> str:
    direction, _, name = text(value).partition(":")
    if direction not in ("max", "min") or not name:
        raise ValueError("max:NAME or min:NAME, such as max:accuracy")
    return text(value)


@dataclass(frozen=True)
class SweepSettings:
    trials: int | None = setting(
        SWEEP, None, whole(1), "N",
        f"how many to draw (default: every combination, or {SAMPLED_TRIALS} with a range)",
    )  # fmt: skip
    metric: str | None = setting(
        SWEEP, None, metric_rule, "max:NAME|min:NAME",
        "the score that ranks the trials (default: the recipe's `best`, accuracy or loss)",
    )  # fmt: skip
    scheduler: str = setting(
        SWEEP, "asha", one_of("asha", "pbt", "none"), "asha|pbt|none",
        "stop poor trials, replace them by forks of good ones, or train all to their end",
    )  # fmt: skip
    decide_after: int = setting(
        SWEEP, 1, whole(1), "N", "evaluations before ASHA's first decision, and between PBT's"
    )
    max_concurrent_trials: int | None = setting(
        SWEEP, None, whole(1), "N", "default: as many as there is room for"
    )
    search: Mapping[str, object] = field(default_factory=dict)  # each as it was given

    @classmethod
    def taken_from(cls, given: dict[str, object]) -> "SweepSettings":
        """Parses the sweep's own settings, and removes them from `given`."""
        parsed = {
            name: parse_value(name, each.metadata["parse"], value)
            for name, each in SWEEP_SETTINGS.items()
            if (value := given.pop(name, None)) is not None
        }
        return cls(**parsed, search=_search_values(given.pop("search", None)))


SWEEP_SETTINGS = {each.name: each for each in fields(SweepSettings) if each.metadata}


def _search_values(given: object) -> dict[str, object]:
    """Parses `search`: a mapping, or one or several texts of the form NAME=VALUES."""
    if not given:
        raise InputError(f"a sweep needs --search {SEARCH_FORM}.")
    if isinstance(given, Mapping):
        return {str(name): values for name, values in given.items()}
    found: dict[str, object] = {}
    for word in given if isinstance(given, list | tuple) else [given]:
        name, _, values = str(word).partition("=")
        if not (name.strip("- ") and values):
            raise InputError(f"--search takes {SEARCH_FORM}, without spaces, not {word!r}.")
        if found.setdefault(name.strip(), values) != values:
            raise InputError(f"--search has {name} twice. Give all of its values in one list.")
    return found
