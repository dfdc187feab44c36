"""--early-stop-patience."""

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint.manifest import Score
from ray_ddp.engine.metrics import ranking
from ray_ddp.loop.run import BuiltInCallback, Run


class EarlyStopping(BuiltInCallback):
    """Counts the evaluations since the best score, and ends the run after too many.

    It counts in every run, so that a patience can be given at a resume.
    """

    state_key = "early_stopping"

    def __init__(self, best: str | None) -> None:
        self._best = best
        self._best_score: Score | None = None
        self._stale_epochs = 0

    def on_start(self, run: Run) -> None:
        if not run.evaluation_due:
            self._stop_if_stale(run)

    def after_evaluation(self, run: Run) -> None:
        score = ranking(run.scores, self._best)
        if run.cadence.evaluates_regularly(run.step):
            if score and (self._best_score is None or score[0] > self._best_score[0]):
                self._best_score, self._stale_epochs = score, 0
            elif run.scores:
                self._stale_epochs += 1
        self._stop_if_stale(run)

    def on_end(self, run: Run) -> None:
        run.summary["stale_epochs"] = self._stale_epochs

    def state_dict(self) -> StateDict:
        return {"best_epoch_score": self._best_score, "stale_epochs": self._stale_epochs}

    def load_state_dict(self, state: StateDict) -> None:
        self._best_score, self._stale_epochs = state["best_epoch_score"], state["stale_epochs"]

    def _stop_if_stale(self, run: Run) -> None:
        if run.cadence.out_of_patience(self._stale_epochs):
            run.stopping = True
