"""The loop's use of `ExtraState`: what it follows, and when it refuses to go on."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping

from torch.optim import Optimizer

from ray_ddp.config import ResolvedConfig
from ray_ddp.engine.extra_state import ExtraState
from ray_ddp.engine.tracking.initial import refuse_overwritten
from ray_ddp.engine.tracking.nodes import cloned
from ray_ddp.engine.tracking.rewind import remember
from ray_ddp.engine.tracking.undo import Snapshot
from ray_ddp.errors import refuse_inexact
from ray_ddp.loop.run import Run
from ray_ddp.parallel.dtensors import local
from ray_ddp.recipe import Recipe
from ray_ddp.utils.checksum import checksums
from ray_ddp.utils.wording import some_of

FUNCTIONS = ("loss", "step", "forward", "collate", "optimizer", "scheduler", "schedule")
MAX_SWITCHES = 16  # a launch, since each costs a check
FIX = "Hold it in a callback whose state_dict and load_state_dict save and restore it."


class Tracking:
    """Follows the model, the optimizers, the callbacks and the functions that training calls."""

    def __init__(
        self, recipe: Recipe, config: ResolvedConfig, sets: list[object], run: Run
    ) -> None:
        self._run, self._config, self._has_callbacks = run, config, bool(recipe.callbacks)
        named = run.strategy.optimizers.named
        roots: dict[str, object] = {"model": run.model}
        roots |= {name: getattr(recipe, name) for name in FUNCTIONS}
        roots |= {f"the optimizer {name}".strip(): each for name, each in named.items()}
        for callback in recipe.callbacks:
            key = callback.state_key
            while key in roots:  # those of one class are told apart by their order
                key += "'"
            roots[key] = callback
        self._optimizers = optimizers_in(named)
        self.state = ExtraState(roots, sets, [run.strategy.trained, *self._optimizers], run.device)
        self._next_look, self._saved_step = 1, 0
        self._switches: set[Hashable] = set()  # each in all the positions that it has had
        self._switched = 0
        self.is_forking = False  # whether the restored state is another run's

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Surrounds `on_start`, so that a resume goes on as if that were not called again."""
        self._saved_step = self._run.step
        self._next_look = self._run.step + 1
        resumes = self._has_callbacks and self._run.step > 0
        with self.state.starting(), self._kept() if resumes else contextlib.nullcontext():
            yield
        self._switches.update(self.state.watch.switches() if self._has_callbacks else ())
        if self.is_forking:
            overwritten = self._run.world.broadcast(self.state.overwritten)
            refuse_overwritten(self._config.allow_inexact, overwritten)
        if missing := some_of(self.state.missing):
            refuse_inexact(
                self._config.allow_inexact,
                f"{missing} had changed by step {self._run.step:,}, and cannot be restored. {FIX}",
            )

    def has_switched(self) -> bool:
        """Tells whether a callback has set a flag as never before. It is a collective."""
        if not self._has_callbacks or self._switched == MAX_SWITCHES:
            return False
        self._switches |= (new := self.state.watch.switches() - self._switches)
        found = self._run.world.any(bool(new))
        self._switched += found
        return found

    def finds_loss(self, saved_step: int) -> bool:
        """Tells whether something has changed that no checkpoint can hold. It is a collective.

        It looks after each save, and after a launch's first step and then ever more rarely.
        """
        step, was_saved = self._run.step, saved_step != self._saved_step
        if step < self._next_look and not was_saved:
            return False
        self._saved_step = saved_step
        if step >= self._next_look:
            self._next_look = 4 * step
            with self._run.world.monitor.extend_timeout():
                self.state.state_dict()
        if self._config.allow_inexact or self._config.timing_only:
            return False
        if not self._run.world.any(bool(self.state.lost)):
            return False
        self.state.lost = next(filter(None, self._run.world.all_gather(self.state.lost)))
        return True

    def refuse(self) -> None:
        """Raises InputError. Call it once the step is saved."""
        name, why = next(iter(self.state.lost.items()))
        refuse_inexact(
            False,
            f"{name} has changed during the run, and a checkpoint cannot hold it: it is {why}. "
            f"The rest of step {self._run.step:,} is saved. {FIX}",
        )

    def remember(self, before: Snapshot | None) -> None:
        """Call when the launch ends, with the copy from before any work that was cut short."""
        committed = dict(zip(before.copied, before.contents, strict=True)) if before else {}
        config = self._config
        remember(f"{config.storage_path}/{config.name}", self.state.watch.own, committed)

    @contextlib.contextmanager
    def _kept(self) -> Iterator[None]:
        """Undoes the block's changes to rates, modes and freezing, and refuses those to weights."""
        trained = self._run.strategy.trained
        groups = [group for each in self._optimizers for group in each.param_groups]
        settings = [cloned({k: v for k, v in each.items() if "param" not in k}) for each in groups]
        modes = {layer: layer.training for layer in trained.modules()}
        flags = {parameter: parameter.requires_grad for parameter in trained.parameters()}
        before = checksums(map(local, flags))
        yield
        for group, values in zip(groups, settings, strict=True):
            group.update({k: v for k, v in values.items() if repr(group.get(k)) != repr(v)})
        for layer, training in modes.items():
            layer.training = training
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)
        if self._run.world.any(checksums(map(local, flags)) != before):
            refuse_inexact(
                self._config.allow_inexact,
                "a callback's on_start has changed the restored weights. It is called again at "
                "each resume, so do that only if run.step == 0.",
            )


def optimizers_in(named: Mapping[str, Optimizer]) -> list[Optimizer]:
    """Returns the optimizers, and those that they wrap."""
    held = (each for outer in named.values() for each in (outer, *vars(outer).values()))
    return [each for each in held if isinstance(each, Optimizer)]
