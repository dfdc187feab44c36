"""Gives the parts of a batch the random numbers that the whole batch drew, and no dropout."""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from ray_ddp.data.seeding import bookmark
from ray_ddp.engine.calls import Span
from ray_ddp.recipe import Batch

aten = torch.ops.aten


class Unrepeatable(Exception):
    """A draw does not split by sample."""


class Draws(TorchDispatchMode):
    """Records the draws of a pass until `replay` is called, and then repeats them."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._drawn: list[tuple[object, Tensor]] = []  # each with the range that it was drawn from
        self.single = 0  # draws of one number
        self.any = False  # whether a real pass would have drawn, for dropout too
        self._span: Span | None = None
        self._position: int | None = None  # of the next draw to repeat

    @property
    def count(self) -> int:
        """The draws that have been recorded, or the position of the next one to repeat."""
        return len(self._drawn) if self._position is None else self._position

    @property
    def recorded(self) -> int:
        return len(self._drawn)

    def replay(self, position: int, span: Span | None = None) -> None:
        """Repeats the draws from that position on: all of each, or the rows of the span."""
        self._position, self._span = position, span

    def of_call(self) -> Callable[[Span], contextlib.AbstractContextManager[object]]:
        """Is `Randomness.of_call`. Python's and numpy's draws go on from one part to the next."""
        start, rewinds = self.count, dict[int, Callable[[], None]]()

        @contextlib.contextmanager
        def repeated(span: Span) -> Iterator[None]:
            before, is_again = self.count, span.slot in rewinds
            afterwards = bookmark(self._device)
            rewinds.setdefault(span.slot, afterwards)()
            self.replay(start, span)
            try:
                yield
            finally:
                self.replay(before if is_again else self.count)
                if is_again:
                    afterwards()

        return repeated

    def __torch_dispatch__(
        self,
        func: Callable[..., Batch],
        types: object,
        args: Sequence[Batch] = (),
        kwargs: Mapping[str, Batch] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is aten.bernoulli_.float:  # a dropout mask, whose shape need not have rows
            self.any = True
            return args[0].fill_(1)
        if (place := _dropout_argument(func)) is not None:
            self.any |= bool(args[place[0]] if place[0] < len(args) else kwargs.get(place[1]))
            given = [0.0 if number == place[0] else each for number, each in enumerate(args)]
            return func(*given, **{k: 0.0 if k == place[1] else v for k, v in kwargs.items()})
        result = func(*args, **kwargs)
        if not (_is_random(func) and isinstance(result, Tensor)):
            return result
        self.any = True
        self.single += result.numel() == 1
        choices = None if result.is_floating_point() else _choices(func, args)
        if self._position is None:
            self._drawn.append((choices, result.clone()))
            return result
        self._position += 1
        if self._position > len(self._drawn) or self._drawn[self._position - 1][0] != choices:
            raise Unrepeatable
        return result.copy_(_share(self._drawn[self._position - 1][1], result.shape, self._span))


class BatchDraws:
    """Counts what is drawn outside the model, where one number may decide for a whole batch.

    Such a draw, as of whether to mix the samples, shows in only some batches. Inside the model it
    is taken for dropout's kin.
    """

    def __init__(self, draws: Draws) -> None:
        self._draws, self._depth, self._mark = draws, 0, (0, host_generators())
        self._single, self._has_drawn = 0, False

    @contextlib.contextmanager
    def outside(self, model: nn.Module) -> Iterator[None]:
        self._mark = self._draws.single, host_generators()
        self._layers = set(model.modules())
        # Hooks on the model itself would be a change to it.
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield
        self._enter(model)
        self._end = host_generators()

    def is_by_sample(self, whole: "BatchDraws") -> bool:
        """Tells whether these parts have drawn as much as the whole batch."""
        is_same = not whole._has_drawn or self._end == whole._end
        return is_same and (not whole._single or self._single == whole._single)

    def _enter(self, layer: nn.Module, *_call: object) -> None:
        if layer in self._layers and not self._depth:
            self._single += self._draws.single - self._mark[0]
            self._has_drawn |= self._mark[1] != host_generators()
        self._depth += layer in self._layers

    def _leave(self, layer: nn.Module, *_call: object) -> None:
        self._depth -= layer in self._layers
        if layer in self._layers and not self._depth:
            self._mark = self._draws.single, host_generators()


def host_generators() -> bytes:
    """Returns the state of Python's and numpy's."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


@functools.cache
def _is_random(func: object) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())


@functools.cache
def _dropout_argument(func: object) -> tuple[int, str] | None:
    """Returns the place and name of the rate, for an operation that has dropout built in."""
    names = ("p",) if func is aten.native_dropout.default else ("dropout_p", "dropout")
    arguments = enumerate(getattr(getattr(func, "_schema", None), "arguments", ()))
    return next(((number, each.name) for number, each in arguments if each.name in names), None)


def _choices(func: object, args: Sequence[Batch]) -> object:
    """Returns what bounds a draw of whole numbers, which may be places in the batch."""
    if func is aten.multinomial.default:
        return args[0].shape[-1]
    return [each for each in args if isinstance(each, int)]


def _share(whole: Tensor, shape: torch.Size, span: Span | None) -> Tensor:
    """Returns the span's rows of a draw, without what lies beyond the part's own padding."""
    if whole.shape == shape:
        return whole
    for axis, (length, own) in enumerate(zip(whole.shape, shape, strict=False)) if span else ():
        assert span
        each = length // span.rows
        if length == each * span.rows and own == each * (span.stop - span.start):
            share = whole.narrow(axis, each * span.start, own)[tuple(map(slice, shape))]
            if share.shape == shape:
                return share
    raise Unrepeatable
