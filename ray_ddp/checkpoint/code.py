"""Keeps each version of a recipe's code, so that weights stay with the code that made them."""

import ast
import functools
import hashlib
import io
import zipfile
from dataclasses import dataclass
from typing import TypedDict

from ray_ddp.checkpoint.serialization import is_intact
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import BACKUP, BUNDLE, parse_json

INDEX, PICKLE, CODE = "index.json", "recipe.pkl", "code/"  # in a bundle


class CodeRecord(TypedDict):
    """A manifest's `code`."""

    recipe: str  # --recipe
    file: str


@dataclass(frozen=True)
class Code:
    recipe: str
    bundle: bytes

    @property
    def record(self) -> CodeRecord:
        return {"recipe": self.recipe, "file": _name_for(self.bundle)}

    def keep(self, folder: Folder) -> None:
        """Stores the bundle where `record` says, unless it is there."""
        if folder.read(name := _name_for(self.bundle)) != self.bundle:
            folder.write(name, self.bundle)


def _name_for(bundle: bytes) -> str:
    return f"{BACKUP}/recipe-{hashlib.sha256(bundle).hexdigest()[:16]}.zip"


def read_bundle(folder: Folder, record: CodeRecord | None) -> bytes | None:
    """Returns that very code, or without a record recipe.zip. None if it is missing or damaged."""
    if record is None:
        bundle = folder.read(BUNDLE)
        return bundle if bundle and is_intact(io.BytesIO(bundle)) else None
    found = (folder.read(name) for name in (record["file"], BUNDLE))
    return next((each for each in found if each and _name_for(each) == record["file"]), None)


def edits(old: bytes, new: bytes) -> list[str]:
    """Returns the names of the files, functions and captured values in which two bundles differ."""
    before, now = _members(old), _members(new)
    was, index = parse_json(before.get(INDEX)), parse_json(now.get(INDEX))
    known = {_syntax(content) for name, content in before.items() if name.startswith(CODE)}
    files = [
        name.removeprefix(CODE)
        for name, content in now.items()
        if name.startswith(CODE)
        and _syntax(content) not in known
        and (name in before or not (PICKLE in now or "digests" in was))
    ]
    if "digests" in was:
        digests = index["digests"].items()
        return files or [name for name, each in digests if was["digests"].get(name, each) != each]
    # Formats 1 to 3 have no more than this.
    functions = {each.get("functions") for each in (was, index)} - {None}
    attributes = {str(each.get("spec")).rpartition(":")[2] for each in (was, index)}
    if files or len(functions) > 1:
        return files or ["its functions"]
    return ["--recipe"] if len(attributes) > 1 else []


@functools.lru_cache(256)
def _syntax(source: bytes) -> str | bytes:
    """Returns what is left of a file without its comments and layout."""
    try:
        return ast.dump(ast.parse(source))
    except (SyntaxError, ValueError):
        return source


def _members(bundle: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
