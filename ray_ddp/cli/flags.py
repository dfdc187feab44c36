"""The flags that the commands share. Imports nothing slow."""

import argparse
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import Field
from typing import Any, NoReturn

from ray_ddp.config import SETTINGS, WHAT, WHERE, flag
from ray_ddp.config_file import over_file
from ray_ddp.errors import InputError, suggestion
from ray_ddp.recipes import OPTIONS_HELP
from ray_ddp.utils.parsers import boolean, text, whole

EXIT_CODES = "exit codes: 0 finished, 1 failed, 2 bad settings or data, 129, 130 or 143 a signal"


def training_epilog() -> str:
    """Returns the end of --help: the options of the built-in recipes, and the exit codes."""
    lines = [
        "a recipe's own options are flags too, and --recipe RECIPE --help lists their defaults"
    ]
    for recipes, helps in OPTIONS_HELP.items():
        lines += ["", f"options of {' and '.join(recipes)}:"]
        lines += [f"  {flag(name):<21} {help}" for name, help in helps.items()]
    return "\n".join([*lines, "", EXIT_CODES])


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, **more: Any) -> None:
        super().__init__(
            prog=f"python -m ray_ddp.{command}",
            description=description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **more,
        )

    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: ")[2].split(" ")[0]
        hint = suggestion(unknown, self._option_string_actions) or " See --help."
        raise InputError(f"{message}.{hint}")

    def group(self, title: str) -> argparse._ArgumentGroup:
        """Returns the part of --help that has this heading."""
        known = (group for group in self._action_groups if group.title == title)
        return next(known, None) or self.add_argument_group(title)

    def add_fields(self, settings: Iterable[Field[object]]) -> None:
        """Adds a flag for each. Values stay text, and absent flags stay absent."""
        for setting in settings:
            group, help = self.group(setting.metadata["group"]), setting.metadata["help"]
            form: dict[str, Any] = {"metavar": setting.metadata["metavar"]}
            default, is_switch = setting.default, setting.metadata["parse"] is boolean
            if is_switch:
                form = {"action": argparse.BooleanOptionalAction}
            if default is not None and not is_switch:
                shown = f"{default:g}" if isinstance(default, float) else default
                help += f" (default: {shown})"
            group.add_argument(flag(setting.name), default=argparse.SUPPRESS, help=help, **form)

    def add_settings(self, without: Collection[str] = ()) -> None:
        """Adds the flags of a run."""
        self.add_fields(each for name, each in SETTINGS.items() if name not in without)
        self.group(WHAT).add_argument(
            "--option", metavar="NAME=VALUE", action="append", default=argparse.SUPPRESS,
            help="an option of the recipe, also one that has a setting's name; may be repeated",
        )  # fmt: skip
        self.group(WHAT).add_argument(
            "--config", metavar="FILE.yaml", default=argparse.SUPPRESS,
            help="any of these settings from a file; flags win",
        )  # fmt: skip

    def add_saved_run(self) -> None:
        group = self.add_argument_group("the run")
        group.add_argument("run", metavar="RUN", help="a run folder, on a disk or s3://")
        group.add_argument(
            "--weights", choices=("best", "last"), default="best", help="default: best"
        )
        group.add_argument("--recipe", help="in place of the recipe stored with the run")
        group.add_argument(
            "--trust-code", action="store_true", help="run stored code that you did not store"
        )

    def add_image_flags(self, skipping: str) -> None:
        """`skipping` is the help of --skip-bad-images."""
        group = self.add_argument_group("images")
        group.add_argument("--skip-bad-images", action="store_true", help=skipping)
        help = "black and white in images of more than 8 bits (default: the run's)"
        group.add_argument("--pixel-range", metavar="A,B", help=help)

    def add_workers(self) -> None:
        """The flags of `WorkerSettings`, for the commands that compute with a saved run."""
        group = self.add_argument_group(WHERE)
        for name, metavar, parse, help in (
            ("num_workers", "N", whole(1), "Ray's workers (default: none, this process computes)"),
            ("batch_size", "N", whole(1), "samples in a pass (default: the run's micro-batch)"),
            ("address", "HOST:PORT", text, "join this Ray cluster, or 'auto'"),
        ):
            group.add_argument(flag(name), metavar=metavar, help=help, type=_typed(parse))
        group.add_argument("--use-gpu", action="store_true", help="compute on a GPU, one a worker")

    def add_output(self, help: str, metavar: str = "FILE") -> argparse._ArgumentGroup:
        """Returns the group, for a command's other flags on what it writes."""
        group = self.add_argument_group("output")
        group.add_argument("--output", metavar=metavar, help=help)
        return group

    def parse_settings(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The file's settings, then the flags. Unknown flags are kept for the recipe."""
        known, rest = self.parse_known_args([_hyphenated(word) for word in arguments])
        given = vars(known)
        file = given.pop("config", None)
        return over_file(file, given | _recipe_options(rest))

    def parse_with_script(self, arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
        """Is `parse_settings`, and also returns what follows two dashes."""
        end = arguments.index("--") if "--" in arguments else len(arguments)
        settings, own = self.parse_settings(arguments[:end]), arguments[end + 1 :]
        if own and not (settings.get("script") or settings.get("help")):
            raise InputError(
                "what follows -- is for a script. Add --script FILE.py, or drop the --."
            )
        return settings, own


def _typed(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Makes a parser of ours a `type` of argparse's, which drops a ValueError's message."""

    def convert(word: str) -> object:
        try:
            return parse(word)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"must be {expected}, not {word!r}") from None

    return convert


def _hyphenated(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _recipe_options(words: list[str]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    while words:
        word = words.pop(0)
        if not word.startswith("--") or word == "--":
            raise InputError(
                f"unexpected {word!r}. Settings are given as --name value; see --help."
            )
        name, equals, value = word[2:].partition("=")
        if not equals and words and not words[0].startswith("--"):
            equals, value = "=", words.pop(0)
        options[name.replace("-", "_")] = value if equals else True
    return options
