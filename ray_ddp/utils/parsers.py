"""Parsers of numbers, switches and words, whether typed as text or given as Python values."""

import math
import operator
import os
from collections.abc import Callable
from typing import Any, TypeAlias

# A parser takes text or any Python value. It raises ValueError with what it expected.
Parser: TypeAlias = Callable[[Any], Any]


def whole(least: int | None = None) -> Parser:
    expected = "a whole number" + ("" if least is None else f" of at least {least}")

    def parse(value: object) -> int:
        try:
            number = float(value) if isinstance(value, float) else _integer(value)
        except (TypeError, ValueError):
            raise ValueError(expected) from None
        if number % 1 or abs(number) >= 2**63 or (least is not None and number < least):
            raise ValueError(expected)
        return int(number)

    return parse


def _integer(value: Any) -> int | float:
    if isinstance(value, bool):
        raise TypeError
    if not isinstance(value, str):
        return operator.index(value)
    try:
        return int(value)
    except ValueError:
        return float(value)  # 1e4, or 64.0 from a spreadsheet


def real(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("a number, such as 0.01 or 1e-3")
    return number


def positive(value: Any) -> float:
    if (number := real(value)) <= 0:
        raise ValueError("a number above 0")
    return number


def fraction(value: Any) -> float:
    if not 0 <= (number := real(value)) < 1:
        raise ValueError("at least 0 and below 1")
    return number


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def text(value: object) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("text that is not empty")
    return str(value)


def one_of(*choices: str) -> Parser:
    def parse(value: object) -> str:
        word = str(value).strip().lower().replace("_", "-")
        if word not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return word

    return parse
