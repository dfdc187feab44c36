"""Looks, a few times in a run, for what the dry run could not yet see."""

import itertools
import logging
from collections.abc import Callable

from ray_ddp.check.inexact import CUT
from ray_ddp.errors import InputError, refuse_inexact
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
        self, has_callbacks: bool, allow_inexact: bool, still_fits: Callable[[], bool] | None
    ) -> None:
        self._has_callbacks, self._allow_inexact = has_callbacks, allow_inexact
        self._still_fits = still_fits
        self._loss_is_due = False

    def on_start(self, run: Run) -> None:
        self._names = {id(p): name for name, p in run.model.named_parameters()}
        layers = run.model.modules() if self._has_callbacks else ()
        self._tables = [table for each in layers for table in (each._parameters, each._modules)]
        self._keys = list(itertools.chain(*self._tables))

    def before_step(self, run: Run) -> None:
        if self._tables and list(itertools.chain(*self._tables)) != self._keys:
            self._check_parameters(run)
        self._check_loss(run)

    def allows_save(self, run: Run) -> bool:
        self._check_parameters(run)
        return True

    def after_step(self, run: Run) -> None:
        is_power = run.step.bit_count() == 1 and run.step.bit_length() % 2 == 1
        if is_power or run.step == run.cadence.last_step:
            with run.world.monitor.extend_timeout():
                self._check_parameters(run)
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
        if renamed := now.keys() - self._names.values():
            refuse_inexact(
                self._allow_inexact,
                f"model() makes no {some_of(renamed)}, so this run could be neither resumed nor "
                "loaded. Set that up in model(); for pruning, with prune.identity.",
            )
        self.on_start(run)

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
