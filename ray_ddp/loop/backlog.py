"""What rank 0 may not have stored yet, kept by the ranks that could survive it."""

from ray_ddp.checkpoint.manager import CheckpointManager
from ray_ddp.checkpoint.manifest import Score
from ray_ddp.checkpoint.pending import Save
from ray_ddp.loop.run import Run


class Backlog:
    """Logged rows, and a checkpoint that may be the best, which later weights cannot replace."""

    def __init__(self, checkpoints: CheckpointManager, run: Run, is_kept: bool) -> None:
        self._checkpoints, self._run, self._is_kept = checkpoints, run, is_kept
        self.rows: list[dict[str, float]] = []
        self.best: Save | None = None  # on rank 1 alone, to spare the others' memory
        self.is_complete = True  # whether this rank could store all of it
        self._best_score: Score = []

    def add_row(self, row: dict[str, float]) -> None:
        if self._is_kept:
            self.rows.append(row)

    def add_checkpoint(self, step: int, score: Score | None) -> None:
        """Call before the save that it stands in for."""
        if self._is_kept and score and score > self._best_score:
            self._best_score, self.best = score, None
            if self._run.rank == 1:
                with self._run.world.isolated():
                    self.best = self._checkpoints.snapshot(step, score)
            self.is_complete = self.best is not None

    def forget_up_to(self, step: int) -> None:
        """Call once rank 0 has stored every checkpoint, the last being of that step."""
        self.best, self.is_complete = None, True
        if self.rows and self.rows[0]["step"] <= step:
            self.rows = [row for row in self.rows if row["step"] > step]
