"""Finds the secrets that are written into source code."""

import ast
import contextlib
import functools
import io
import linecache
import tokenize
import types
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ray_ddp.packaging.sources import MAX_FILES
from ray_ddp.utils.redaction import MIN_LENGTH, REDACTED, WORDS, is_secret, redacted_forms

# Calls whose first argument names a setting, and whose second or `default` is its value.
LOOKUPS = frozenset(["add_argument", "get", "getenv", "putenv", "setdefault"])

Pair = tuple[str, ast.AST | None]  # a name, and the expression that goes by it


class _Scanned(NamedTuple):
    secrets: frozenset[str]
    rest: bytes


def without_secrets(source: bytes) -> bytes:
    """Returns the source with REDACTED in the place of each secret that is written into it."""
    return _scanned(source).rest


def secrets_of(code: types.CodeType) -> frozenset[str]:
    """Returns the secrets that are written into the file or notebook cell of this code."""
    return _scanned("".join(linecache.getlines(code.co_filename)).encode(errors="replace")).secrets


@functools.lru_cache(MAX_FILES)
def _scanned(source: bytes) -> _Scanned:
    nodes = _nodes(source)
    secrets = _secrets(nodes)
    for value in secrets:
        for quote in "\"'":
            quoted = f"{quote}{value}{quote}".encode(errors="replace")
            source = source.replace(quoted, f"{quote}{REDACTED}{quote}".encode())
    for node in nodes:
        if (text := _text(node)) and (hidden := redacted_forms(text)) != text:
            source = source.replace(text.encode(errors="replace"), hidden.encode(errors="replace"))
    return _Scanned(secrets, source)


def _nodes(source: bytes) -> list[ast.AST]:
    """Includes lines that are commented out."""
    nodes: list[ast.AST] = []
    with contextlib.suppress(SyntaxError, ValueError, tokenize.TokenError):
        nodes += ast.walk(ast.parse(source))
        for token in tokenize.tokenize(io.BytesIO(source).readline):
            if token.type == tokenize.COMMENT and {*"\"'"} & {*token.string}:
                with contextlib.suppress(SyntaxError, ValueError):
                    nodes += ast.walk(ast.parse(token.string.lstrip("# ")))
    return nodes


def _secrets(nodes: Iterable[ast.AST]) -> frozenset[str]:
    return frozenset(
        text
        for node in nodes
        for name, value in _named(node)
        for text in map(_text, getattr(value, "elts", [value]))
        if len(text) >= MIN_LENGTH and is_secret(name, text) and not _names_a_variable(text)
    )


def _named(node: ast.AST) -> Iterator[Pair]:
    """Yields what the node assigns to a name, passes under one, or makes the default of one."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            yield from zip(map(_name, names), values, strict=False)
        case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target):
            yield _name(target), node.value
        case ast.keyword():
            yield _name(node), node.value
        case ast.arguments():
            ordered = [*node.posonlyargs, *node.args][::-1]
            yield from zip(map(_name, ordered), node.defaults[::-1], strict=False)
            yield from zip(map(_name, node.kwonlyargs), node.kw_defaults, strict=True)
        case ast.Dict():
            for key, value in zip(node.keys, node.values, strict=True):
                # Plain words are more likely a label, as in {"password": "account"}.
                if _text(value) and not WORDS.fullmatch(_text(value)):
                    yield _text(key), value
        case ast.Call(args=[first, *others]) if _name(node.func) in LOOKUPS:
            defaults = [each.value for each in node.keywords if each.arg == "default"]
            for value in (*others, *defaults):
                if _text(value) and not _text(value).startswith("-"):
                    yield _text(first), value


def _name(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        return _text(node.slice)
    names = (getattr(node, field, None) for field in ("id", "attr", "arg"))
    return next(filter(None, names), "")


def _text(node: ast.AST | None) -> str:
    value = node.value if isinstance(node, ast.Constant) else ""
    if isinstance(value, bytes) and value.isascii():
        return value.decode()
    return value if isinstance(value, str) else ""


def _names_a_variable(text: str) -> bool:
    """Tells whether it is such as "HF_TOKEN", which says where a secret is."""
    return text.isupper() and text.isidentifier() and is_secret(text, text)
