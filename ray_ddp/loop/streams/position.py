"""A stream's part of the run's state, and what the user is told of its resume."""

import io
import pickle
import time

import torch

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint import serialization
from ray_ddp.config import ResolvedConfig
from ray_ddp.data.streams.digest import Digest
from ray_ddp.data.streams.fed import FedReader
from ray_ddp.data.streams.files import Files, lost_files
from ray_ddp.data.streams.read_ahead import ReadAhead
from ray_ddp.data.streams.reader import Position, Reader, Resumed
from ray_ddp.data.streams.stream import IteratorSnapshot
from ray_ddp.errors import InputError, refuse_inexact
from ray_ddp.events import Notice
from ray_ddp.loop.run import Run
from ray_ddp.startup.workload import Workload
from ray_ddp.utils.wording import some_of

TICK_SECONDS = 15.0
OUTCOMES = {
    Resumed.BY_STATE: (
        "Note: the stream goes on exactly, from its state_dict. Its next samples are the same."
    ),
    Resumed.BY_REPLAY: (
        "Note: the stream goes on exactly, by replay. It was read again up to this step."
    ),
    Resumed.STATE_DIFFERS: "goes on from its state_dict, but gives other samples than before",
    Resumed.REPLAY_DIFFERS: "was read again up to this step, but gave other samples than before",
    Resumed.AFRESH: "does not repeat, or its data has changed, so its epoch would begin afresh",
}


class StreamPosition:
    """Every rank knows where the stream stands, so any can save. It adds to the `notes`."""

    def __init__(self, workload: Workload, run: Run, notes: list[str]) -> None:
        self._reader, self._run, self._notes = workload.reader, run, notes
        self._after: dict[int, Position] = {}  # the last finished step, and the one under way
        self._inexact_steps: list[int] = []
        self._files = run.world.broadcast(self._reader.files if self._reader else [])
        self._is_fed = run.world.broadcast(isinstance(self._reader, FedReader))
        self._allow_inexact = workload.config.allow_inexact
        self._waiting: tuple[Position, Files] | None = None  # restored, and still to be found
        if self._reader:
            notes += _opening_notes(self._reader, workload.config)

    def note(self, step: int, position: Position) -> None:
        """Call before that step is taken."""
        self._after = {n: each for n, each in self._after.items() if n == step - 1}
        self._after[step] = position
        if position.ends_epoch:
            self._run.progress.epoch_ends.append(step)

    def note_late_end(self) -> None:
        """Call when the last finished step turns out to have ended its epoch."""
        step, progress = self._run.step, self._run.progress
        if not self._run.cadence.eval_every:  # a stop at this step made only an extra evaluation
            progress.evaluated_step = min(progress.evaluated_step, step - 1)
        self.note(step, self._after[step]._replace(ends_epoch=True))

    def state_dict(self) -> StateDict:
        if (position := self._after.get(self._run.step)) is None:
            return {}
        return {
            "epoch": position.epoch,
            "steps": position.steps,
            "ends_epoch": position.ends_epoch,
            "origin": list(position.origin),
            "marks": [list(mark) for mark in position.marks],
            "anchor": _stored(position.anchor),
            "inexact_steps": self._inexact_steps,
            "files": self._files,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Is a collective, in which rank 0 finds the place again."""
        position = self._after[self._run.step] = Position(
            epoch=state["epoch"],
            steps=state["steps"],
            ends_epoch=state["ends_epoch"],
            origin=Digest(*state["origin"]),
            marks=tuple(Digest(*mark) for mark in state["marks"]),
            anchor=_loaded(state["anchor"]),
        )
        self._waiting = position, state.get("files", [])
        self._inexact_steps = state["inexact_steps"]
        if not self._is_fed:
            self._notes.append(self._find_place())

    def finish_restoring(self) -> None:
        """Finds the place in a fed stream, which needs the callbacks. It is a collective."""
        if self._waiting:
            with self._run.world.monitor.extend_timeout():
                note = self._find_place()
            if self._run.rank == 0:
                self._run.world.monitor.emit(Notice(note))

    def _find_place(self) -> str:
        """Returns a note on how it was found. Raises InputError if samples would be missed."""
        assert self._waiting
        run, world = self._run, self._run.world
        (position, files), self._waiting = self._waiting, None
        found = self._seek(self._reader, position) if self._reader else None
        resumed = world.broadcast(found)
        while resumed is None:
            resumed = world.broadcast(None)
        if resumed.is_exact and (lost := some_of(lost_files(files, self._files))):
            raise InputError(
                "the training stream has lost files since the run was saved, or a part of them: "
                f"{lost}. Put them back, or choose another --name (--init-from carries the weights "
                "over)."
            )
        note = OUTCOMES[resumed]
        if not resumed.is_exact:
            refuse_inexact(
                self._allow_inexact,
                f"the training stream {note}, and samples would come twice or not at all. Seed "
                "its shuffle, or give it a state_dict and load_state_dict that hold its position.",
            )
            note = f"Note: as --allow-inexact permits, the stream {note}."
            self._inexact_steps = [*self._inexact_steps, run.step]
        run.summary["stream_resume"] = resumed.value
        run.summary["inexact_resumes"] = len(self._inexact_steps)
        return note

    def _seek(self, reader: Reader | ReadAhead, position: Position) -> Resumed:
        world, steps, told_at = self._run.world, 0, time.monotonic()

        def tick() -> None:
            nonlocal steps, told_at
            steps += 1
            if time.monotonic() - told_at > TICK_SECONDS:
                told_at = time.monotonic()
                world.broadcast(None)  # or else the others' wait would time out
                text = f"Reading the stream again, to find step {self._run.step:,}: {steps:,} done"
                world.monitor.emit(Notice(text, "dim"))

        return reader.seek(position, tick)


def _opening_notes(reader: Reader | ReadAhead, config: ResolvedConfig) -> list[str]:
    if _loaded(_stored(reader.first_anchor)):
        way = "loads its state_dict, and checks the samples that follow"
    else:
        way = "is by replay: it reads the epoch again up to its step, and checks the samples"
    notes = [f"Note: rank 0 reads the stream, in its own order, and deals it out. A resume {way}."]
    if not (config.steps or config.max_steps):
        notes.append("Note: an epoch lasts until the stream ends. If it never does, pass --steps.")
    if isinstance(reader, FedReader):
        notes.append("Note: the run can change what the stream gives, so nothing is read ahead.")
    elif config.loader_workers > isinstance(reader, ReadAhead):
        notes.append(
            "Note: a stream has one reader, whatever --loader-workers says. Move slow work on a "
            "sample to `collate`, which the workers share."
        )
    return notes


def _stored(anchor: IteratorSnapshot | None) -> StateDict | None:
    """The stream's state is a file within the file, so that it cannot spoil a checkpoint."""
    if anchor is None:
        return None
    serialization.save(pickle.loads(anchor.state), file := io.BytesIO())
    state = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
    return {"chunks": anchor.chunks, "digest": list(anchor.digest), "state": state}


def _loaded(stored: StateDict | None) -> IteratorSnapshot | None:
    """Returns None for a state with objects in it, since loading those could run code."""
    if stored is None:
        return None
    try:
        state = serialization.load(io.BytesIO(stored["state"].numpy().tobytes()))
    except pickle.UnpicklingError:
        return None
    return IteratorSnapshot(stored["chunks"], Digest(*stored["digest"]), pickle.dumps(state))
