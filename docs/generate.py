"""Writes the flag reference from the commands' parsers, and the API reference from docstrings."""

import argparse
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import ray_ddp
from ray_ddp.config import flag
from ray_ddp.inference.saved import SavedRun
from ray_ddp.packaging.resolve import find_recipe
from ray_ddp.recipes import OPTIONS_HELP

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "`make docs` generates this page from the source."
COMMANDS = ("train", "sweep", "evaluate", "predict", "export", "runs", "bench")
PARTS = {
    "Training": ["fit", "Result", "Recipe", "DataInfo", "Callback", "Run", "local_cluster"],
    "Your own loop": ["start", "ScriptRun", "per_sample"],
    "Sweeps": ["run_sweep", "SweepResult", "Trial"],
    "Using a run": ["load_model", "load_run", "SavedRun"],
}
NAMES = r"\w+(?:,\s+\w+)*"


def table(heading: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(heading) + " |", "|---" * len(heading) + "|", *lines])


def flags_page() -> Iterator[str]:
    yield "# Flags"
    yield f"{NOTICE} `--help` shows the same. Each switch of a run also has a form `--no-NAME`."
    of_train: list[list[str]] = []
    for command in COMMANDS:
        parser = importlib.import_module(f"ray_ddp.{command}").build_parser()
        yield f"## {command}"
        yield f"`python -m ray_ddp.{command}`: {parser.description}"
        is_like_train = command in ("sweep", "bench")
        if is_like_train:
            yield "It takes the following besides [the flags of a run](#train)."
        for group in parser._action_groups:
            rows = [flag_row(each) for each in group._group_actions if each.dest != "help"]
            of_train += rows if command == "train" else []
            if rows := [row for row in rows if not (is_like_train and row in of_train)]:
                yield table([str(group.title).capitalize(), "Meaning"], rows)
    yield "## Options of the built-in recipes"
    for recipes, helps in OPTIONS_HELP.items():
        defaults = find_recipe(recipes[-1])[0].options
        rows = [[f"`{flag(n)}`", text, shown(defaults[n])] for n, text in helps.items()]
        yield table([" and ".join(f"`{name}`" for name in recipes), "Meaning", "Default"], rows)


def shown(default: object) -> str:
    return "" if default in (None, "") else {"True": "on", "False": "off"}.get(*[str(default)] * 2)


def flag_row(action: argparse.Action) -> list[str]:
    value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
    words = [*action.option_strings[:1], *[str(value)] * (action.nargs != 0)]
    words += ["..."] * (action.nargs in ("+", "*"))
    return [f"`{' '.join(words)}`", " ".join((action.help or "").split())]


def api_page() -> Iterator[str]:
    yield "# API"
    yield f"{NOTICE} Import these names from `ray_ddp`; `SavedRun` is what `load_run` returns."
    yield "Later releases keep these names and their arguments. All other modules are internal."
    public = {name: getattr(ray_ddp, name) for name in ray_ddp.__all__} | {"SavedRun": SavedRun}
    errors = [name for name, each in public.items() if each.__module__ == "ray_ddp.errors"]
    placed = {*errors, *(name for names in PARTS.values() for name in names)}
    parts = PARTS | {"Data": [name for name in public if name not in placed], "Errors": errors}
    for title, names in parts.items():
        yield f"## {title}"
        for name in names:
            yield f"### {name}"
            yield from entry(name, public[name])


def entry(name: str, value: object) -> Iterator[str]:
    text = inspect.getdoc(value) or ""
    if isinstance(value, type) and issubclass(value, Exception):
        yield f"A kind of {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}."
    elif "Attributes:" not in text and name != "Callback":
        yield f"```text\n{signature(name, value)}\n```"
    for block in text.split("\n\n"):
        title, _, body = block.partition(":\n")
        if title in ("Args", "Attributes", "Raises"):
            items = re.findall(rf"^    ({NAMES}): (.*(?:\n        .*)*)", body, re.M)
            rows = [[re.sub(r"(\w+)", r"`\1`", a), b] for a, b in items]
            heading = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}[title]
            yield table([heading, "Meaning"], [[" ".join(c.split()) for c in row] for row in rows])
        elif title == "Methods":
            yield table(["Method", "Meaning"], [method(value, n) for n in re.findall(r"\w+", body)])
        else:
            yield block


def method(owner: object, name: str) -> list[str]:
    function = getattr(owner, name)
    return [f"`{signature(name, function)}`", " ".join((inspect.getdoc(function) or "").split())]


def signature(name: str, function: object) -> str:
    """Returns it without types and `self`, and without the keywords that are flags."""
    whole = inspect.signature(function)
    kept = [
        each.replace(annotation=each.empty, default=ellipsis_for(each.default))
        for each in whole.parameters.values()
        if each.name != "self" and repr(each.default) != "..."
    ]
    text = str(inspect.Signature(kept)).replace("Ellipsis", "...")
    if len(name + text) > 100:
        text = "(\n    " + text[1:-1].replace(", ", ",\n    ") + ",\n)"
    return name + text


def ellipsis_for(default: object) -> object:
    return ... if repr(default) == "<factory>" else default


def pages() -> dict[Path, str]:
    made = {"flags.md": flags_page(), "api.md": api_page()}
    return {REFERENCE / name: "\n\n".join(blocks) + "\n" for name, blocks in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
