"""Pieces of English that several messages share."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ray_ddp.utils.redaction import redacted

MAX_LISTED = 20
SHARDING = (
    "For a large model, --shard optimizer splits the optimizer's state over the workers, and "
    "--shard full the weights and gradients too."
)
# Control codes, and the marks that reverse the direction of text.
UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def count(number: int, noun: str) -> str:
    """Returns "1 step", "2 steps" or "2 batches"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}es" if noun.endswith("batch") else f"{number:,} {noun}s"


def printable(name: str | Path) -> str:
    """File names from old archives are not always UTF-8."""
    return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


def escaped(name: str | Path) -> str:
    """Returns a file or class name with whatever a terminal would obey spelt out, as in \\x1b."""
    return UNSAFE.sub(lambda found: ascii(found[0])[1:-1], printable(name))


def for_terminal(message: str) -> str:
    """Returns a message of any number of lines without secrets, and `escaped`."""
    return "\n".join(map(escaped, redacted(message).expandtabs().split("\n")))


def list_reasons(reasons: Mapping[Path, str]) -> str:
    """Returns an indented line for each of the first files, and one that counts the rest."""
    lines = [escaped(f"{path}: {why}") for path, why in list(reasons.items())[:MAX_LISTED]]
    if len(reasons) > MAX_LISTED:
        lines.append(f"and {len(reasons) - MAX_LISTED:,} more")
    return "".join(f"\n  {line}" for line in lines)


def some_of(names: Iterable[str]) -> str:
    """Lists up to three names, or two and the number of the others."""
    shown = sorted(map(escaped, names))
    return (
        ", ".join(shown) if len(shown) <= 3 else f"{shown[0]}, {shown[1]} and {len(shown) - 2} more"
    )
