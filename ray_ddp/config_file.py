"""Reads settings from a YAML file."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

import yaml
from yaml.reader import ReaderError

from ray_ddp.config import SETTINGS, option_values
from ray_ddp.errors import InputError

MAX_BYTES = 64 << 10
NOTHING = ("", "~", "null", "Null", "NULL")
FORM = "Write one `setting: value` a line, with plain spaces and no tabs or no-break spaces."


def over_file(file: str | os.PathLike | None, given: Mapping[str, object]) -> dict[str, object]:
    """Returns the file's settings and options, with the given ones in their place."""
    stored = read_settings(file) if file else {}
    options = option_values(stored.pop("option", None))
    for name in given.keys() - SETTINGS.keys():
        options.pop(name, None)
    options |= option_values(given.get("option"))
    return {**stored, **given, **({"option": options} if options else {})}


def read_settings(file: str | os.PathLike) -> dict[str, object]:
    """Returns a file's settings as text, since YAML would read 1:4 as 64 and 1e-3 as text."""
    path = Path(file).expanduser()
    try:
        root = yaml.compose(_read_bytes(path), yaml.BaseLoader)
    except ReaderError as error:
        raise InputError(
            f"{path} is not plain text in UTF-8 ({error.reason}, at position {error.position}). "
            "Save it with that encoding."
        ) from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}," if mark else str(path)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(f"{where} is not valid YAML: {problem}. {FORM}") from None
    except RecursionError:
        raise InputError(f"{path} is nested; write one `setting: value` a line.") from None
    if root is None or root.value == "":
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no settings. {FORM}")
    return _settings(path, root, nested=("option", "search"))


def _settings(
    path: Path, root: yaml.MappingNode, nested: Collection[str] = ()
) -> dict[str, object]:
    settings: dict[str, object] = {}
    lines: dict[str, int] = {}
    for key, value in root.value:
        line = key.start_mark.line + 1
        parts = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if isinstance(value, yaml.MappingNode) and key.value in nested:
            parts = []
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *parts)):
            raise InputError(f"{path}, line {line}, is nested; write one `setting: value` a line.")
        if any("\N{NO-BREAK SPACE}" in node.value and not node.style for node in (key, *parts)):
            raise InputError(
                f"{path}, line {line}, has a no-break space. Type a plain space in its place, or "
                "quote the value if it is a part of that."
            )
        name = key.value.strip().lstrip("-").replace("-", "_")
        if lines.setdefault(name, line) != line:
            raise InputError(
                f"{path} sets {key.value} on lines {lines[name]} and {line}. Keep one."
            )
        if isinstance(value, yaml.MappingNode):
            settings[name] = _settings(path, value)
        elif isinstance(value, yaml.SequenceNode):
            settings[name] = [node.value for node in parts]
        elif value.style or value.value not in NOTHING:
            settings[name] = value.value
    return settings


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read --config {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 10} KB for settings.")
    return raw
