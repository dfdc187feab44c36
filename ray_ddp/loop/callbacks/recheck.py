"""Refuses parameters that the model gains or renames during a run."""

import itertools

from ray_ddp.errors import InputError, refuse_inexact
from ray_ddp.loop.run import BuiltInCallback, Run
from ray_ddp.utils.wording import some_of


class Recheck(BuiltInCallback):
    """Acts after steps 1, 4, 16 and so on, and after the last. It changes nothing."""

    def __init__(self, has_callbacks: bool, allow_inexact: bool) -> None:
        self._has_callbacks, self._allow_inexact = has_callbacks, allow_inexact

    def on_start(self, run: Run) -> None:
        self._names = {id(p): name for name, p in run.model.named_parameters()}
        layers = run.model.modules() if self._has_callbacks else ()
        self._tables = [table for each in layers for table in (each._parameters, each._modules)]
        self._keys = list(itertools.chain(*self._tables))

    def before_step(self, run: Run) -> None:
        if self._tables and list(itertools.chain(*self._tables)) != self._keys:
            self._check_parameters(run)

    def allows_save(self, run: Run) -> bool:
        self._check_parameters(run)
        return True

    def after_step(self, run: Run) -> None:
        is_power = run.step.bit_count() == 1 and run.step.bit_length() % 2 == 1
        if is_power or run.step == run.cadence.last_step:
            with run.world.monitor.extend_timeout():
                self._check_parameters(run)

    def before_evaluation(self, run: Run) -> None:
        self._check_parameters(run)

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
