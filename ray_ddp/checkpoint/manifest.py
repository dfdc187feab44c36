"""Checkpoints. One counts only once its manifest, with checksums, has been written."""

import hashlib
import io
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NotRequired, TypeAlias, TypedDict

import numpy as np
import torch

from ray_ddp.errors import InputError
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import FORMAT_VERSION, WEIGHTS, Document, check_format

MANIFEST = "manifest.json"
# What pickle needs to rebuild numpy's numbers and arrays of them.
NUMPY_PARTS: list[Any] = [
    np.ndarray,
    np.dtype,
    np.float64(0).__reduce__()[0],
    np.zeros(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDU"},
]

Score: TypeAlias = list[float]  # compared in order; higher is better


class FileRecord(TypedDict):
    bytes: int
    sha256: str


class Manifest(TypedDict):
    format_version: int
    step: int
    score: Score | None
    position: Document
    files: dict[str, FileRecord]
    sha256: NotRequired[str]


class Damaged(Exception):
    """A file of a checkpoint is missing or fails its checksum."""


@dataclass
class Checkpoint:
    step: int
    position: Document
    files: dict[str, bytes]


def to_bytes(state: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def from_bytes(content: bytes) -> Any:
    """Loads tensors and plain Python and numpy values. Any other pickle is refused."""
    added = [part for part in NUMPY_PARTS if part not in torch.serialization.get_safe_globals()]
    with torch.serialization.safe_globals(added):
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def name_of(step: int) -> str:
    return f"checkpoints/step-{step:08d}"


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _seal(manifest: Manifest) -> str:
    body = {key: value for key, value in manifest.items() if key != "sha256"}
    return _sha256(json.dumps(body, sort_keys=True).encode())


class Checkpoints:
    """The checkpoints in one run folder."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._written: dict[int, Manifest] = {}  # manifests known to be good

    def steps(self) -> list[int]:
        """Returns the step of every checkpoint folder, whole or not, oldest first."""
        found = (re.fullmatch(r"step-(\d{8,})", name) for name in self.folder.names("checkpoints"))
        return sorted(int(match[1]) for match in found if match)

    def any_written(self) -> bool:
        return any(MANIFEST in self.folder.names(name_of(step)) for step in self.steps())

    def save(
        self, step: int, contents: Mapping[str, object], position: Document, score: Score | None
    ) -> None:
        """Writes the files and then the manifest.

        A step is saved again once it has been evaluated. Files that it already has are then kept.
        """
        written = self._written[step]["files"] if step in self._written else {}
        files: dict[str, FileRecord] = {}
        for name, state in contents.items():
            if name in written:
                files[name] = written[name]
                continue
            content = to_bytes(state)
            self.folder.write(f"{name_of(step)}/{name}", content)
            files[name] = {"bytes": len(content), "sha256": _sha256(content)}
        manifest: Manifest = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "score": score,
            "position": position,
            "files": files,
        }
        manifest["sha256"] = _seal(manifest)
        self.folder.write(f"{name_of(step)}/{MANIFEST}", json.dumps(manifest, indent=1).encode())
        self._written = {step: manifest}

    def manifest(self, step: int) -> Manifest | None:
        """Returns None if the checkpoint's writing was cut short. Raises Damaged."""
        content = self.folder.read(f"{name_of(step)}/{MANIFEST}")
        if content is None:
            return None
        try:
            manifest = json.loads(content)
            intact = manifest["sha256"] == _seal(manifest) and manifest["step"] == step
        except (ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise Damaged(f"{MANIFEST} fails its checksum")
        check_format(manifest, self.folder.path(name_of(step)))
        return manifest

    def read(self, manifest: Manifest, name: str) -> bytes:
        content = self.folder.read(f"{name_of(manifest['step'])}/{name}")
        if content is None:
            raise Damaged(f"{name} is missing")
        if _sha256(content) != manifest["files"][name]["sha256"]:
            raise Damaged(f"{name} fails its checksum")
        return content

    def newest_good(self) -> tuple[Checkpoint | None, list[str]]:
        """Returns the checkpoint to resume from, and what is wrong with each newer one.

        Raises InputError if the folder has weights but no good checkpoint.
        """
        complaints: list[str] = []
        for step in reversed(self.steps()):
            try:
                if manifest := self.manifest(step):
                    files = {name: self.read(manifest, name) for name in manifest["files"]}
                    self._written = {step: manifest}
                    return Checkpoint(step, manifest["position"], files), complaints
            except Damaged as damage:
                complaints.append(f"{self.folder.path(name_of(step))} is damaged ({damage})")
        if complaints or WEIGHTS in self.folder.names():
            raise InputError(
                f"{self.folder} has no good checkpoint to resume from, and was left as it is. "
                "Restore one, or choose another --name."
                + "".join(f"\n  {complaint}" for complaint in complaints)
            )
        return None, []

    def discard_after(self, step: int) -> None:
        for later in self.steps():
            if later > step:
                self._remove(later)

    def manifests(self) -> dict[int, Manifest]:
        """Returns the intact ones, oldest first."""
        found = {}
        for step in self.steps():
            try:
                if manifest := self.manifest(step):
                    found[step] = manifest
            except Damaged:
                continue
        return found

    def prune(self, keep: int) -> None:
        """Removes all but the newest `keep` and the best."""
        manifests = self.manifests()
        kept = {*list(manifests)[-keep:], *(m["step"] for m in best_first(manifests)[:1])}
        for step in self.steps():
            if kept and step not in kept:
                self._remove(step)

    def _remove(self, step: int) -> None:
        # Manifest first: a removal cut short then looks half-written, not damaged.
        self.folder.remove(f"{name_of(step)}/{MANIFEST}")
        self.folder.remove(name_of(step))


def best_first(manifests: Mapping[int, Manifest]) -> list[Manifest]:
    """Returns those that have a score. Of equals, the earlier one comes first."""
    scored = [manifest for manifest in manifests.values() if manifest["score"] is not None]
    return sorted(scored, key=lambda manifest: manifest["score"] or [], reverse=True)
