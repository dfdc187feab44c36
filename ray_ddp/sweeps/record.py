"""sweep.json: the trials of a sweep, with the score of each evaluation and how each has ended."""

import dataclasses
import enum
from dataclasses import dataclass, field

from ray_ddp.checkpoint.manifest import Checkpoints, name_of
from ray_ddp.errors import InputError
from ray_ddp.store.folder import PARTIAL, Folder
from ray_ddp.store.ownership import is_nothing
from ray_ddp.store.run import FORMAT_VERSION, SWEEP, Document, check_format, parse_json, write_json
from ray_ddp.sweeps.space import Values
from ray_ddp.utils.wording import some_of

COPY = "sweep-copy.json"


class Status(enum.StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    PAUSED = "paused"  # the scheduler may yet have it go on
    STOPPED = "stopped"  # by the scheduler
    FINISHED = "finished"
    DIVERGED = "diverged"
    FAILED = "failed"


@dataclass
class TrialRecord:
    name: str
    values: Values
    status: Status = Status.WAITING
    steps: list[int] = field(default_factory=list)  # of its evaluations, with its parent's
    scores: list[float | None] = field(default_factory=list)  # of its own; None: not finite
    score: float | None = None  # of the weights that its run keeps: the best, or else the last
    ranking: list[float] | None = None  # by which the run has picked those
    finished_at: int = 0
    ancestors: list[str] = field(default_factory=list)  # of a fork: its parent, and so on
    stops: bool = False  # whether the scheduler has told it to pause
    error: str | None = None

    @property
    def parent(self) -> str | None:
        return self.ancestors[0] if self.ancestors else None

    @property
    def last_step(self) -> int:
        return max([self.finished_at, *self.steps])

    def add_score(self, step: int, score: float | None, ranking: list[float] | None) -> None:
        self.steps.append(step)
        self.scores.append(score)
        if self.ranking is None or (ranking or []) > self.ranking:
            self.score, self.ranking = score, ranking

    def wake(self) -> None:
        self.status, self.stops, self.error = Status.WAITING, False, None

    def is_saved(self, sweep: Folder) -> bool:
        """Tells whether its run has a checkpoint of its last evaluation, or a later one."""
        saved = Checkpoints(sweep.child(self.name)).manifests()
        return max(saved, default=0) >= max(self.steps)

    @property
    def forked_at(self) -> int:
        """The step of its parent's checkpoint, or 0."""
        inherited = len(self.steps) - len(self.scores)
        return self.steps[inherited - 1] if inherited else 0

    def fork_from(self, sweep: Folder) -> str:
        """Returns the location of that checkpoint."""
        return sweep.child(f"{self.parent}/{name_of(self.forked_at)}").location


@dataclass
class Record:
    settings: Document  # that all trials share, and the sweep's own that may not change
    trials: list[TrialRecord] = field(default_factory=list)
    metric: str | None = None  # as "max:val_accuracy", from the first evaluation on
    rounds: int = 0  # that population-based training has finished
    cpus_per_worker: float | None = None  # of the latest launch, on which the bits depend

    def add(self, values: Values) -> TrialRecord:
        number = int(self.trials[-1].name.removeprefix("trial-")) + 1 if self.trials else 1
        self.trials.append(TrialRecord(f"trial-{number:03}", values))
        return self.trials[-1]

    def __getitem__(self, name: str) -> TrialRecord:
        return next(trial for trial in self.trials if trial.name == name)

    def with_status(self, *statuses: Status) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.status in statuses]

    def gain(self, score: float | None) -> float:
        """Returns a number that is higher for a better score."""
        if score is None:
            return float("-inf")
        return -score if (self.metric or "").startswith("min") else score

    def is_sound(self, trial: TrialRecord) -> bool:
        has_ended_badly = trial.status in (Status.DIVERGED, Status.FAILED)
        return trial.score is not None and not has_ended_badly

    def ranked(self) -> list[TrialRecord]:
        """Returns the trials, the best first. Those that have diverged or failed come last."""

        def merit(trial: TrialRecord) -> tuple[bool, float, bool]:
            return (
                self.is_sound(trial),
                self.gain(trial.score),
                trial.status is Status.FINISHED,
            )

        return sorted(self.trials, key=merit, reverse=True)

    def write(self, folder: Folder, with_copy: bool = False) -> None:
        trials = {"trials": list(map(vars, self.trials))}
        document = {"format_version": FORMAT_VERSION} | vars(self) | trials
        with folder.as_series():
            for name in (SWEEP, COPY)[: 1 + with_copy]:
                write_json(folder, name, document)

    @classmethod
    def read(cls, folder: Folder) -> "Record | None":
        """Returns None for a folder that holds nothing. Raises InputError for a foreign one."""
        for name in (SWEEP, COPY):
            if "format_version" in (document := parse_json(folder.read(name))):
                check_format(document, folder.path(name))
                if record := cls._parsed(document):
                    return record
        names = [name for name in folder.names() if not is_nothing(folder, name)]
        if others := [n for n in names if not (PARTIAL.fullmatch(n) and n.startswith(".sweep"))]:
            raise InputError(
                f"{folder} is not empty (it holds {some_of(others)}), and has no {SWEEP} that "
                "ray_ddp can read. Nothing was changed. Choose another --name or --storage-path."
            )
        return None

    @classmethod
    def _parsed(cls, document: Document) -> "Record | None":
        try:
            trials = [TrialRecord(**each) for each in document["trials"]]
            trials = [dataclasses.replace(each, status=Status(each.status)) for each in trials]
            rest = {each.name: document[each.name] for each in dataclasses.fields(cls)}
            return dataclasses.replace(cls(**rest), trials=trials)
        except (KeyError, TypeError, ValueError):
            return None
