"""What a sweep searches: lists and ranges of values, and the trials that it draws from them."""

import contextlib
import csv
import itertools
import math
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from ray_ddp.config import SETTINGS, Option, flag, parse_options, parse_value
from ray_ddp.errors import InputError
from ray_ddp.script.spec import OWN_SETTINGS, RECIPES_ONLY
from ray_ddp.sweeps.settings import MAX_TRIALS, SAMPLED_TRIALS, SEARCH_FORM
from ray_ddp.utils.parsers import real
from ray_ddp.utils.redaction import redacted_values

Value = TypeVar("Value")
Values: TypeAlias = dict[str, Option]  # one trial's, by their keys in the `Space`

OWN = "option."  # before a name that is the recipe's or the script's, although a setting has it
# These belong to the sweep as a whole.
FIXED = ("recipe", "script", "name", "storage_path", "address", "launcher", "use_gpu", "verbose")
FACTORS, RESAMPLE_CHANCE = (0.8, 1.25), 0.25  # of population-based training
MAX_VALUES = 10_000  # of one list
RANGE = re.compile(r"([-+.\deE]+):([-+.\deE]+)(?::(\w+))?")


@dataclass(frozen=True)
class Choice:
    values: Sequence[Option]

    @property
    def is_fractional(self) -> bool:
        numbers = all(type(each) in (int, float) for each in self.values)
        return numbers and float in map(type, self.values) and len(self.values) > 1

    def draw(self, chance: random.Random) -> Option:
        return chance.choice(self.values)

    def perturb(self, value: float, chance: random.Random) -> Option:
        """Returns the next lower or the next higher value."""
        ordered = sorted(self.values, key=real)
        at = ordered.index(value)
        return chance.choice([*ordered[max(0, at - 1) : at], *ordered[at + 1 : at + 2]])

    def __str__(self) -> str:
        return ", ".join(map(str, self.values))


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool
    is_fractional: bool

    def draw(self, chance: random.Random) -> Option:
        high = self.high if self.is_fractional else self.high + 1
        if self.is_log:
            return self._nearest(self.low * (high / self.low) ** chance.random())
        return self._nearest(chance.uniform(self.low, high))

    def perturb(self, value: float, chance: random.Random) -> Option:
        moved = self._nearest(value * chance.choice(FACTORS))
        return self.draw(chance) if moved == value or chance.random() < RESAMPLE_CHANCE else moved

    def _nearest(self, value: float) -> float:
        """Rounds to a thousandth of the value or of the range, so that it is short to type."""
        if not self.is_fractional:
            return int(min(math.floor(value), self.high))
        step = min(abs(value), self.high - self.low) or 1
        return min(max(round(value, 2 - math.floor(math.log10(step))), self.low), self.high)

    def __str__(self) -> str:
        kind = "logarithmic" if self.is_log else "uniform"
        return f"{self.low:g} to {self.high:g}, {kind}" + ", whole" * (not self.is_fractional)


class Space:
    """`options` are the recipe's defaults, and None for a script.

    Its keys are the settings' names, and with `OWN` before them the recipe's or the script's.
    """

    def __init__(self, search: Mapping[str, object], options: Mapping[str, Option] | None) -> None:
        self.dimensions: dict[str, Choice | Range] = {}
        for name, given in search.items():
            key, parse = _meaning(name, options)
            if key in self.dimensions:
                raise InputError(f"--search has {name} twice. Give all of its values in one list.")
            self.dimensions[key] = _dimension(name, given, parse)

    def draw(self, count: int | None, seed: int) -> list[Values]:
        """Returns distinct trials in a random order. A higher count only adds to them."""
        dimensions, chance = self.dimensions, random.Random(seed)
        lists = {key: each.values for key, each in dimensions.items() if isinstance(each, Choice)}
        size = math.prod(map(len, lists.values()))
        count = min(count or size, size) if len(lists) == len(dimensions) else count
        if (count := count or SAMPLED_TRIALS) > MAX_TRIALS:
            raise InputError(
                f"the sweep would have {count:,} trials, and the limit is {MAX_TRIALS:,}. Draw "
                "fewer with --trials."
            )
        # The lists' combinations take turns, so that chance leaves none of them out.
        grid = list(itertools.product(*lists.values())) if size <= MAX_VALUES else [()]
        chance.shuffle(grid)
        rows: dict[tuple[Option, ...], None] = {}
        # A narrow range may have fewer values than there are trials.
        for combination in itertools.islice(itertools.cycle(grid), 20 * count):
            given = dict(zip(lists, combination, strict=False))
            rows[
                tuple(given[k] if k in given else d.draw(chance) for k, d in dimensions.items())
            ] = None
        return [dict(zip(dimensions, row, strict=True)) for row in list(rows)[:count]]

    def perturb(self, values: Values, chance: random.Random) -> Values:
        """Changes the fractional numbers. The others may decide the model's shape or its steps."""
        fractional = {key: each for key, each in self.dimensions.items() if each.is_fractional}
        return values | {k: each.perturb(real(values[k]), chance) for k, each in fractional.items()}


def shown(values: Mapping[str, Value]) -> dict[str, Value]:
    """Returns the values under the shortest names that tell them apart."""
    short = {key: key.removeprefix(OWN) for key in values}
    return {key if short[key] in values else short[key]: value for key, value in values.items()}


def _meaning(
    typed: str, options: Mapping[str, Option] | None
) -> tuple[str, Callable[[object], Option]]:
    """Returns a name's key, and the parser of its values."""
    spelling = typed.lstrip("-").removeprefix(OWN)
    name, is_own = spelling.replace("-", "_"), typed.startswith(OWN)
    is_scripts = options is None and name in (*OWN_SETTINGS, *RECIPES_ONLY)
    if name in SETTINGS and not (is_own or is_scripts):
        if name in FIXED:
            raise InputError(f"{flag(name)} is the same for all trials, and cannot be searched.")
        return name, lambda value: _plain(name, value)
    if options is None:
        return OWN + spelling, _literal
    if name not in options:
        parse_options({name: None}, options)  # which names the nearest one
        raise InputError(f"the recipe has no option {name!r}.")
    if options[name] is None:
        return OWN + name, _literal
    return OWN + name, lambda value: parse_options({name: value}, options)[name]


def _plain(name: str, value: object) -> Option:
    """Returns a setting's value in a form that JSON and a command line keep."""
    if value is None or value == "default":
        return None
    parsed = parse_value(name, SETTINGS[name].metadata["parse"], value)
    if name == "num_workers":
        return parsed[0] if parsed[0] == parsed[1] else f"{parsed[0]}:{parsed[1]}"
    return ",".join(parsed) or "none" if isinstance(parsed, tuple) else parsed


def _literal(value: object) -> Option:
    """Gives a value its likely type, where nothing declares one."""
    if not isinstance(value, str):
        value = getattr(value, "item", lambda: value)()  # numpy's
        return value if isinstance(value, Option) else str(value)
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})", value):
        return int(value)
    with contextlib.suppress(ValueError):
        return real(value) if re.search("[.eE]", value) else value
    return value


def _dimension(name: str, given: object, parse: Callable[[object], Option]) -> Choice | Range:
    if isinstance(given, str) and (found := RANGE.fullmatch(given.strip())):
        return _range(name, found[1], found[2], found[3], parse)
    if isinstance(given, str):
        given = [each.strip() for each in next(csv.reader([given], skipinitialspace=True), [])]
    if isinstance(given, Mapping) or not hasattr(given, "__iter__"):
        raise InputError(
            f"the search for {name} must be a list, or a text such as '1e-4:1e-1' for a range, "
            f"not {given!r:.80}. Ray Tune's own spaces work with `fit` in a Tuner."
        )
    items = list(itertools.islice(given, MAX_VALUES + 1))
    if not 0 < len(items) <= MAX_VALUES or any(isinstance(i, str) and not i for i in items):
        raise InputError(
            f"--search {name} must have 1 to {MAX_VALUES:,} values, and no empty one. "
            f"Write {SEARCH_FORM}."
        )
    values = list(dict.fromkeys(map(parse, items)))
    if any(redacted_values({name: each})[name] != each for each in values):
        raise InputError(f"--search {name} has a secret, which the sweep would store and show.")
    return Choice(values)


def _range(
    name: str, first: str, last: str, scale: str | None, parse: Callable[[object], Option]
) -> Range:
    low, high = parse(first), parse(last)
    if not (isinstance(low, int | float) and isinstance(high, int | float)) or low >= high:
        raise InputError(f"--search {name}={first}:{last} must go from a number to a higher one.")
    if scale not in (None, "log", "uniform") or (scale == "log" and low <= 0):
        raise InputError(
            f"--search {name}: a range may end in :uniform, or in :log if it lies above 0."
        )
    is_fractional = float in (type(low), type(high))
    is_log = scale == "log" if scale else is_fractional and 0 < 10 * low <= high * (1 + 1e-9)
    kind = float if is_fractional else int
    return Range(kind(low), kind(high), is_log, is_fractional)
