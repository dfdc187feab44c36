"""Looks, a few times in a run, for what the dry run could not yet see."""

import logging
from collections.abc import Callable, Sequence

from ray_ddp.callback import Callback
from ray_ddp.check.inexact import CUT
from ray_ddp.check.side_effects import Marks, changed, marks_of
from ray_ddp.errors import InputError
from ray_ddp.loop.callbacks.users import overrides
from ray_ddp.loop.run import BuiltInCallback, Run
from ray_ddp.utils import paging
from ray_ddp.utils.wording import some_of

logger = logging.getLogger(__name__)
FIRST_LOSS_CHECK = 16


class Recheck(BuiltInCallback):
    """Acts after steps 1, 4, 16 and so on, and after the last. It changes nothing.

    `still_fits` tells whether the loss still combines as the dry run found; None skips that.
    """

    def __init__(
        self,
        functions: Sequence[object],
        callbacks: Sequence[Callback],
        still_fits: Callable[[], bool] | None,
    ) -> None:
        self._roots, self._still_fits = [*functions, *callbacks], still_fits
        self._saved = [each for each in callbacks if overrides(each, "state_dict")]
        self._names: dict[int, str] = {}
        self._marks: Marks | None = None
        self._loss_is_due = False

    def on_start(self, run: Run) -> None:
        self._names = {id(p): name for name, p in run.model.named_parameters()}

    def before_step(self, run: Run) -> None:
        if self._marks is None:  # by now each callback has started
            self._marks = self._unsaved(run)
        self._check_loss(run)

    def after_step(self, run: Run) -> None:
        is_power = run.step.bit_count() == 1 and run.step.bit_length() % 2 == 1
        if is_power or run.step == run.cadence.last_step:
            with run.world.monitor.extend_timeout():
                self._check_parameters(run)
                self._check_unsaved(run)
            # Later, since a rank that is lost during its collective would cost this step.
            self._loss_is_due = run.step >= min(FIRST_LOSS_CHECK, run.cadence.last_step)

    def before_evaluation(self, run: Run) -> None:
        self._check_parameters(run)
        self._check_loss(run)

    def _check_parameters(self, run: Run) -> None:
        now = dict(run.model.named_parameters())
        if new := [name for name, p in now.items() if p.requires_grad and id(p) not in self._names]:
            raise InputError(
                f"the model has gained {some_of(new)} during the run, which the workers do not "
                "share. Make every layer in model(), frozen or unused until it is needed."
            )
        renamed = [name for name, p in now.items() if self._names.get(id(p)) != name]
        self._names = {id(p): name for name, p in now.items()}
        if renamed and run.rank == 0:
            logger.warning(
                "Warning: model() makes no %s, so this run can be neither resumed nor loaded. "
                "Set that up in model(); for pruning, with prune.identity.",
                some_of(renamed),
            )

    def _check_unsaved(self, run: Run) -> None:
        if self._marks and (names := changed(self._marks, self._unsaved(run))):
            self._marks = {}
            logger.warning(
                "Warning: no checkpoint holds %s, which changed during the run. If training needs "
                "that after a resume, keep it in the model or in a callback's state_dict.",
                some_of(names),
            )

    def _check_loss(self, run: Run) -> None:
        if not (self._still_fits and self._loss_is_due):
            return
        with run.world.monitor.extend_timeout(), paging.enabled(run.strategy.is_sharded):
            self._loss_is_due, fits = False, self._still_fits()
        if not fits:
            self._still_fits = None
            if run.rank == 0:
                logger.warning(
                    "Warning: by step %d the loss of a batch is no longer the mean of its parts', "
                    "%s. Start again with forward=, loss= and whole_batch_loss=True.",
                    run.step,
                    CUT,
                )

    def _unsaved(self, run: Run) -> Marks:
        skipped = [run.strategy.trained, *self._saved]
        return marks_of(self._roots, skipped) if run.rank == 0 else {}
