"""Flags and exit codes, shared by the commands. Imports nothing slow."""

import argparse
import io
import os
import select
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn, TextIO

from ray_ddp.config import NEWER_SETTINGS, SETTINGS, WHAT, WHERE, flag
from ray_ddp.config_file import read_settings
from ray_ddp.errors import InputError, RayDDPError, RunStopped, suggestion, users_traceback
from ray_ddp.parsers import boolean
from ray_ddp.wording import for_terminal

OPTIONS_HELP = """\
a recipe's own options are flags too; --recipe RECIPE --help lists them. Those of `images`:
  --model NAME          a torchvision classifier, or timm/NAME (default: resnet18)
  --image-size N        side of the square that images are cut to (default: 224)
  --pretrained          start from the model's published weights
  --freeze-backbone     train only the last layer
  --no-flip             do not mirror training images
  --skip-bad-images     go on without images that cannot be read
  --pixel-range A,B     the values of black and white in images of more than 8 bits

exit codes: 0 finished, 1 failed, 2 bad settings or data, 129, 130 or 143 stopped by a signal"""

LAST_WORDS_SECONDS = 2.0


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

    def add_settings(self, without: Collection[str] = ()) -> None:
        """A flag for each setting. Values stay text, and absent flags stay absent."""
        groups: dict[str, argparse._ArgumentGroup] = {}
        for name, setting in SETTINGS.items():
            if name in without:
                continue
            title, help = setting.metadata["group"], setting.metadata["help"]
            if title not in groups:
                groups[title] = self.add_argument_group(title)
            form: dict[str, Any] = {"metavar": setting.metadata["metavar"]}
            default, is_switch = setting.default, setting.metadata["parse"] is boolean
            if name in NEWER_SETTINGS:  # it may be a recipe's own option, with or without a value
                form = {"metavar": form["metavar"] or "BOOL", "nargs": "?", "const": True}
            elif is_switch:
                form = {"action": argparse.BooleanOptionalAction}
            if default is not None and not is_switch:
                shown = f"{default:g}" if isinstance(default, float) else default
                help += f" (default: {shown})"
            groups[title].add_argument(flag(name), default=argparse.SUPPRESS, help=help, **form)
        groups[WHAT].add_argument(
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

    def add_use_gpu(self) -> None:
        group = self.add_argument_group(WHERE)
        group.add_argument("--use-gpu", action="store_true", help="compute on the first GPU")

    def add_output(self, help: str, metavar: str = "FILE") -> argparse._ArgumentGroup:
        """Returns the group, for a command's other flags on what it writes."""
        group = self.add_argument_group("output")
        group.add_argument("--output", metavar=metavar, help=help)
        return group

    def parse_settings(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The file's settings, then the flags. Unknown flags are kept for the recipe."""
        known, rest = self.parse_known_args([_hyphenated(word) for word in arguments])
        given = vars(known)
        from_file = read_settings(given.pop("config")) if "config" in given else {}
        return from_file | given | _recipe_options(rest)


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


def run(main: Callable[[list[str]], None]) -> NoReturn:
    """Runs a command, turning errors into a message and an exit code."""
    if sys.stdout is None or sys.stderr is None:
        sys.exit("error: standard output or error is closed. Redirect it to /dev/null instead.")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    exit_code, message = 0, ""
    try:
        main(sys.argv[1:])
    except RunStopped as error:
        exit_code = error.exit_code
        message = "" if error.reported else str(error)[0].upper() + str(error)[1:]
    except RayDDPError as error:
        exit_code, message = error.exit_code, "" if error.reported else f"error: {error}"
    except KeyboardInterrupt:
        exit_code = 130
    except Exception as error:
        if not (isinstance(error, BrokenPipeError) and _has_no_reader(sys.stdout)):
            exit_code, message = 1, users_traceback(error)
    give_up = threading.Timer(LAST_WORDS_SECONDS, os._exit, [exit_code])
    if exit_code > 128:  # whoever sent the signal is not kept waiting by a reader
        give_up.start()
    message = f"{for_terminal(message)}\n" if message else ""
    for stream, last_words in ((sys.stdout, ""), (sys.stderr, message)):
        try:
            stream.write(last_words)
            stream.flush()
        except OSError:  # `| head`. Python would try once more as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    give_up.cancel()
    sys.exit(exit_code)


def _has_no_reader(stream: TextIO) -> bool:
    """A broken pipe of the recipe's own is a failure, and only the output's is not."""
    poll = select.poll()
    poll.register(stream, select.POLLERR)
    return bool(poll.poll(0))
