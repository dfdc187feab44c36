"""Checkpoints. One counts only once its manifest, with checksums, has been written."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import IO, NotRequired, TypeAlias, TypedDict

from ray_ddp.checkpoint import frozen, serialization
from ray_ddp.checkpoint.code import CodeRecord
from ray_ddp.checkpoint.formats import v2, v3
from ray_ddp.checkpoint.migrations import migrate_position
from ray_ddp.checkpoint.serialization import FileRecord
from ray_ddp.errors import InputError
from ray_ddp.store.folder import PARTIAL, Folder, open_folder, split_location
from ray_ddp.store.run import (
    BACKUP,
    CHECKPOINTS,
    CONFIG_COPY,
    FORMAT_VERSION,
    MANIFEST,
    WEIGHTS,
    Document,
    check_format,
    read_summary,
)

SAVED = f"{BACKUP}/has-checkpoints"  # tells lost checkpoints from a run that never had one
EVALUATED = "evaluated-"  # and the name of a file that a step's evaluation has changed since
OUR_FILES = re.compile(
    rf"({EVALUATED})?(model|optimizer|sync|parts-\d+)\.pt|{MANIFEST}|{v3.FILE.pattern}"
)

Score: TypeAlias = list[float]  # compared in order; higher is better


class Manifest(TypedDict):
    format_version: int
    step: int
    score: Score | None
    position: Document
    files: dict[str, FileRecord]
    code: NotRequired[CodeRecord]
    frozen: NotRequired[v2.FrozenRecord]
    interim: NotRequired[bool]  # it is kept only while it is the newest
    sha256: NotRequired[str]


class Damaged(Exception):
    """A file of a checkpoint is missing or fails its checksum."""


@dataclass
class Checkpoint:
    manifest: Manifest
    files: dict[str, IO[bytes]]  # checked, and open
    frozen: IO[bytes] | None = None  # likewise
    shares: list[v3.Entry] | None = None  # an outline of the ranks' files, which `files` then lacks

    def close(self) -> None:
        for file in filter(None, (*self.files.values(), self.frozen)):
            file.close()


def name_of(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step:08d}"


def step_at(location: str) -> tuple[Folder, int] | None:
    """Returns the run and the step, if the location is named as a checkpoint's folder is."""
    if not (found := re.fullmatch(rf".*/{CHECKPOINTS}/step-(\d+)", str(open_folder(location)))):
        return None
    return open_folder(split_location(split_location(location)[0])[0]), int(found[1])


def stored_name(manifest: Manifest, name: str) -> str:
    return EVALUATED + name if EVALUATED + name in manifest["files"] else name


def _seal(manifest: Manifest) -> str:
    body = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


class Checkpoints:
    """The checkpoints in one run folder. Lost frozen weights are looked for in `frozen_sources`."""

    def __init__(self, folder: Folder, frozen_sources: frozen.Sources = tuple) -> None:
        self.folder, self.frozen_sources = folder, frozen_sources
        self._known: dict[int, Manifest] | None = None
        self._is_marked = False
        # Has the ranks check their own files, and outlines them. It raises Damaged.
        self.outline_shares: Callable[[Manifest], list[v3.Entry]] | None = None

    @property
    def known(self) -> dict[int, Manifest]:
        """The intact manifests. They are read once, since only the lock's holder changes them."""
        if self._known is None:
            self._known = self.manifests()
        return self._known

    def steps(self) -> list[int]:
        """Returns the step of every checkpoint folder, whole or not, oldest first."""
        names = self.folder.names(CHECKPOINTS)
        found = (re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", name) for name in names)
        return sorted(int(match[1]) for match in found if match)

    def any_written(self) -> bool:
        """Tells whether the run has ever had a checkpoint, even if none is left."""
        folder, steps = self.folder, self.steps()
        return (
            any(MANIFEST in folder.names(name_of(step)) for step in steps)
            or folder.read(SAVED) is not None
            or WEIGHTS in folder.names()
            or bool(read_summary(folder).get("steps"))
            # Format 1 has no mark, but no second checkpoint beside half a first.
            or (len(steps) > 1 and folder.read(CONFIG_COPY) is None)
        )

    def save(
        self,
        step: int,
        contents: Mapping[str, object],
        position: Document,
        score: Score | None,
        code: CodeRecord,
        frozen_record: v2.FrozenRecord | None = None,
        rank_files: Mapping[str, FileRecord] | None = None,
        is_interim: bool = False,
    ) -> None:
        """Writes the files and then the manifest. The frozen and the ranks' must be there already.

        A whole checkpoint of this step stays whole at every instant. It is left as it is unless the
        step has been evaluated since, and then only gains files.
        """
        if self.has(step, position["evaluated_step"]):
            return
        whole, files = self.known.get(step), dict(rank_files or {})
        for name, state in contents.items():
            if whole and name in whole["files"]:
                files[name] = whole["files"][name]
                if serialization.save(state, None) != files[name]:
                    files[EVALUATED + name] = self.write(step, EVALUATED + name, state)
            else:
                files[name] = self.write(step, name, state)
        manifest: Manifest = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "score": score,
            "position": position,
            "files": files,
            "code": code,
        }
        if frozen_record:
            manifest["frozen"] = frozen_record
        if is_interim and not whole:
            manifest["interim"] = True
        self.commit(manifest)

    def commit(self, manifest: Manifest) -> None:
        """Writes the manifest, which makes its files a checkpoint."""
        step, manifest["sha256"] = manifest["step"], _seal(manifest)
        self.folder.write(f"{name_of(step)}/{MANIFEST}", json.dumps(manifest, indent=1).encode())
        self.known[step] = manifest
        if not self._is_marked:
            self.folder.write(SAVED, b"")
            self._is_marked = True

    def has(self, step: int, evaluated_step: int) -> bool:
        """Tells whether the step is stored, and has not been evaluated since."""
        whole = self.known.get(step)
        return whole is not None and whole["position"]["evaluated_step"] >= evaluated_step

    def write(self, step: int, name: str, state: object) -> FileRecord:
        """Writes one file of a checkpoint, which counts for nothing until a manifest names it."""
        attempts: list[FileRecord] = []
        path = f"{name_of(step)}/{name}"
        self.folder.write(path, lambda file: attempts.append(serialization.save(state, file)))
        return attempts[-1]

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
        manifest["position"] = migrate_position(manifest["position"])
        return manifest

    def manifests(self) -> dict[int, Manifest]:
        """Reads the intact ones, oldest first."""
        found = {}
        for step in self.steps():
            try:
                if manifest := self.manifest(step):
                    found[step] = manifest
            except Damaged:
                continue
        return found

    def open(self, manifest: Manifest, name: str) -> IO[bytes]:
        """Returns a file whose checksum is right. Raises Damaged."""
        name = stored_name(manifest, name)
        found = self.folder.open(f"{name_of(manifest['step'])}/{name}")
        if found is None:
            raise Damaged(f"{name} is missing")
        if found.sha256 != manifest["files"][name]["sha256"]:
            found.file.close()
            raise Damaged(f"{name} fails its checksum")
        return found.file

    def open_frozen(self, record: v2.FrozenRecord) -> IO[bytes]:
        """Returns the frozen weights. Raises FrozenWeightsLost."""
        return frozen.open_stored(self.folder, record, self.frozen_sources)

    def newest_good(self) -> tuple[Checkpoint, list[str]]:
        """Returns the checkpoint to resume from, and what is wrong with each newer one.

        Raises InputError if there is none, or if its frozen weights are lost.
        """
        complaints: list[str] = []
        for step in reversed(self.steps()):
            try:
                if manifest := self.manifest(step):
                    return self._opened(manifest), complaints
            except Damaged as damage:
                complaints.append(f"{self.folder.path(name_of(step))} is damaged ({damage})")
        lost = f"{self.folder.path(CHECKPOINTS)} has had checkpoints, and now has no {MANIFEST}"
        raise InputError(
            f"{self.folder} has no good checkpoint to resume from, and was left as it is. "
            "Restore one, or choose another --name."
            + "".join(f"\n  {complaint}" for complaint in complaints or [lost])
        )

    def _opened(self, manifest: Manifest) -> Checkpoint:
        checkpoint = Checkpoint(manifest, {})
        try:
            shared: set[str] = set()
            if self.outline_shares and (shared := set(v3.files_in(manifest["files"]))):
                checkpoint.shares = self.outline_shares(manifest)
            for name in manifest["files"]:
                if not (name.startswith(EVALUATED) or name in shared):
                    checkpoint.files[name] = self.open(manifest, name)
            if "frozen" in manifest:
                checkpoint.frozen = self.open_frozen(manifest["frozen"])
        except (Damaged, InputError):
            checkpoint.close()
            raise
        return checkpoint

    def has_lost_best(self, manifest: Manifest) -> bool:
        """Tells whether the checkpoint that was the best at this one's time has no manifest."""
        best = manifest["position"]["best_epoch_score"]
        scores = (each["score"] for each in self.known.values())
        return bool(best) and not any(score and score[0] >= best[0] for score in scores)

    def sweep(self, step: int) -> None:
        """Removes half-written checkpoints, and those after the one that a launch goes on from."""
        # Weights without a manifest may be all that is left of the best.
        spares_older = step in self.known and self.has_lost_best(self.known[step])
        for each in self.steps():
            if each > step or not (each in self.known or spares_older):
                self._remove(each)

    def prune(self, keep: int, finished_step: int | None) -> None:
        """Removes all but the newest `keep`, the best, and a kept result's last and best.

        An interim one stays only while it is the newest, and is not among the `keep`. The last one
        from before the latest change of code or length stays too.
        """
        known = self.known
        lasting = [step for step in sorted(known) if not known[step].get("interim")]
        kept = {*lasting[-keep:], *sorted(known)[-1:]}
        kept |= {*_best_step(known), *_best_step(known, regular=True)}
        kept.update(_before_changes(known)[-1:])
        if finished_step is not None:
            kept |= {finished_step, *_best_step(up_to(known, finished_step), regular=True)}
        for step in sorted(known.keys() - kept):
            self._remove(step)

    def sweep_frozen(self, in_use: v2.FrozenRecord | None = None) -> None:
        """Removes the frozen weights that no checkpoint needs, as far as that can be told."""
        if self.known.keys() >= set(self.steps()):
            records = [in_use, *(manifest.get("frozen") for manifest in self.known.values())]
            frozen.remove_all_but(self.folder, {each["file"] for each in records if each})

    def _remove(self, step: int) -> None:
        """Removes only our files. A folder with other files and no manifest is the user's."""
        names = self.folder.names(name_of(step))
        ours = [name for name in names if _is_ours(name)]
        if MANIFEST in ours or ours == names:
            # Manifest first: a removal cut short then looks half-written, not damaged.
            self.folder.remove_files(name_of(step), sorted(ours, key=lambda n: n != MANIFEST))
        self.known.pop(step, None)


def _is_ours(name: str) -> bool:
    partial = PARTIAL.fullmatch(name)
    return bool(OUR_FILES.fullmatch(partial[1] if partial else name))


def up_to(manifests: Mapping[int, Manifest], last: int) -> dict[int, Manifest]:
    return {step: manifest for step, manifest in manifests.items() if step <= last}


def best_first(manifests: Mapping[int, Manifest], regular: bool = False) -> list[Manifest]:
    """Returns those that have a score. Of equals, the earlier one comes first.

    The extra evaluation of a last step counts only while it is the last, since a run that had not
    stopped there would have made none. With `regular` it does not count at all.
    """
    last = None if regular else max(manifests, default=None)
    scored = [
        manifest
        for step, manifest in sorted(manifests.items())
        # A regular evaluation starts the running means afresh.
        if manifest["score"] is not None
        and (step == last or not manifest["position"]["since_epoch"])
    ]
    return sorted(scored, key=lambda manifest: manifest["score"] or [], reverse=True)


def _before_changes(manifests: Mapping[int, Manifest]) -> list[int]:
    """Returns the steps after which an unfinished run went on with other code or another length."""
    return [
        step
        for (step, one), (_, later) in itertools.pairwise(sorted(manifests.items()))
        if step < (length := one["position"]["horizon"])
        and (
            length != later["position"]["horizon"]
            or one.get("code") not in (None, later.get("code"))
        )
    ]


def _best_step(manifests: Mapping[int, Manifest], regular: bool = False) -> Collection[int]:
    return [manifest["step"] for manifest in best_first(manifests, regular)[:1]]
