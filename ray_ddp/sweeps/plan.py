"""What all trials of a sweep share, and how a trial's values become a run."""

import dataclasses
import functools
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from ray_ddp.config import SETTINGS, Config, TrialInfo, flag, option_name, option_values
from ray_ddp.launch.spec import LaunchRequest
from ray_ddp.launch.steering import Steering
from ray_ddp.recipe import Recipe
from ray_ddp.script.spec import Script
from ray_ddp.store.folder import open_folder, split_location
from ray_ddp.sweeps.record import Record, TrialRecord
from ray_ddp.sweeps.space import OWN, Values, shown
from ray_ddp.utils.parsers import boolean
from ray_ddp.utils.redaction import redacted_command, redacted_values


@dataclass(frozen=True)
class Plan:
    given: Mapping[str, object]  # the settings as the user gave them, without the sweep's name
    folder: str
    trials_at_once: int = 1

    def with_cpus(self, cpus: float | None) -> "Plan":
        whole = int(cpus) if cpus and cpus % 1 == 0 else cpus
        return dataclasses.replace(self, given={**self.given, "cpus_per_worker": whole})

    def settings(self, values: Values) -> dict[str, object]:
        """Returns the settings of a run with these values. A script's own are not among them."""
        own = {} if "script" in self.given else _own(values)
        settings = {**self.given, **{k: v for k, v in values.items() if not k.startswith(OWN)}}
        options = option_values(settings.pop("option", None)) | own
        return {k: v for k, v in settings.items() if k not in own or k in SETTINGS} | (
            {"option": options} if options else {}
        )

    def request(
        self, trial: TrialRecord, trained: Recipe | Script | None, steering: Steering | None = None
    ) -> LaunchRequest:
        place = {"storage_path": self.folder, "name": trial.name}
        if trial.parent:
            place["fork_from"] = trial.fork_from(open_folder(self.folder))
        config = Config.from_settings(self.settings(trial.values) | place)
        sweep = split_location(self.folder)[1]
        labels = tuple(f"{sweep}-{name}" for name in (trial.name, *trial.ancestors))
        info = TrialInfo(shown(trial.values), labels, self.trials_at_once)
        config = dataclasses.replace(config, trial=info)
        if isinstance(trained, Script) and trained.function:
            keywords = own_keywords(trial.values)
            trained = Script(function=functools.partial(trained.function, **keywords))
        elif isinstance(trained, Script):
            trained = Script(trained.file, _arguments(trained, trial.values))
        return LaunchRequest(config, trained, steering=steering)

    def commands(
        self, record: Record, trial: TrialRecord, trained: Recipe | Script | None
    ) -> list[str]:
        """Returns what trains the trial again: a command, and before it one for each parent."""
        lineage = [*(record[name] for name in reversed(trial.ancestors)), trial]
        folder, commands = open_folder(self.folder), list[str]()
        storage, name = split_location(folder.location)
        for each, child in zip(lineage, [*lineage[1:], None], strict=True):
            settings = self.settings(each.values)
            if len(lineage) > 1:
                settings["name"] = f"{name}-{each.name}"
            if each.parent:
                settings["fork_from"] = open_folder(storage, f"{name}-{each.parent}").location
            if child:
                settings["max_steps"] = child.forked_at
            commands.append(_command(settings, each.values, trained))
        return commands


def own_keywords(values: Values) -> Values:
    """Returns what a function with the user's own loop is called with."""
    return {name.replace("-", "_"): value for name, value in _own(values).items()}


def _own(values: Values) -> Values:
    return {key.removeprefix(OWN): value for key, value in values.items() if key.startswith(OWN)}


def _arguments(script: Script, values: Values) -> list[str]:
    """The searched ones come last, where they win. True and False give and omit a switch."""
    words = list(script.arguments)
    for name, value in _own(values).items():
        if value is not None and value is not False:
            words += _flag(f"--{name}", value)
    return words


def _flag(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [name if value else f"--no-{name[2:]}"]
    return [f"{name}={value}"] if str(value).startswith("-") else [name, str(value)]


def _command(settings: dict[str, object], values: Values, trained: Recipe | Script | None) -> str:
    settings = {n: _without_path(value) for n, value in settings.items() if value is not None}
    if isinstance(trained, Recipe) or (isinstance(trained, Script) and trained.function):
        return _call(settings, values, isinstance(trained, Recipe))
    options, words = option_values(settings.pop("option", None)), list[str]()
    for name, value in settings.items():
        if isinstance(value, list | tuple):
            value = (":" if name == "num_workers" else ",").join(map(str, value))
        is_switch = name in SETTINGS and SETTINGS[name].default is False
        words += _flag(flag(name), boolean(value) if is_switch else value)
    for name, value in options.items():
        is_plain = option_name(name) == name
        words += _flag(flag(name), value) if is_plain else ["--option", f"{name}={value}"]
    if isinstance(trained, Script) and (own := _arguments(trained, values)):
        words += ["--", *own]
    return shlex.join(redacted_command(["python", "-m", "ray_ddp.train", *words]))


def _without_path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _call(settings: dict[str, object], values: Values, is_recipe: bool) -> str:
    """Returns a call of `fit`, for what no command can name."""

    def keywords(named: Mapping[str, object]) -> list[str]:
        return [f"{name.replace('-', '_')}={v!r}" for name, v in redacted_values(named).items()]

    first = str(settings.pop("recipe" if is_recipe else "script"))
    if options := option_values(settings.pop("option", None)):
        settings["option"] = redacted_values({n: _without_path(v) for n, v in options.items()})
    if not is_recipe and _own(values):
        first = f"functools.partial({', '.join([first, *keywords(_own(values))])})"
    return f"ray_ddp.fit({', '.join([first, *keywords(settings)])})"
