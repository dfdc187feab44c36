"""The walk: which of a recipe's objects are followed, and which are no state."""

import collections
import enum
import functools
import inspect
import io
import itertools
import queue
import random
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset, IterableDataset

from ray_ddp.callback import Callback
from ray_ddp.data.streams.digest import digest_of
from ray_ddp.engine.tracking.nodes import (
    Array,
    Delegate,
    Draws,
    Items,
    Node,
    Opaque,
    Path,
    Table,
    Variables,
)
from ray_ddp.engine.tracking.usage import is_called, names_used, usage_in, usage_of
from ray_ddp.errors import InputError
from ray_ddp.utils.device import storage_address
from ray_ddp.utils.reachable import Generator, is_data, is_users_class, is_users_file, walk

MAX_NODES = 300_000
MAX_LIBRARY_DEPTH = 6  # objects of libraries within each other
PROBED_ITEMS, PROBED_DEPTH = 32, 3  # of nested data, to notice edits inside them
SCALARS = (bool, int, float, complex, str, bytes, type(None))
REGISTRIES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "training")
MODULE_HOOKS = frozenset(vars(nn.Module())) - {*REGISTRIES, "_modules"} | {"_compiled_call_impl"}
OPTIMIZERS_OWN = ("state", "param_groups", "defaults")
# Their objects report, wait or read, and hold nothing that training goes on from.
TOOLS = (
    "ray_ddp", "ray", "tqdm", "rich", "loguru", "IPython", "matplotlib", "PIL", "h5py", "lmdb",
    "wandb", "mlflow", "tensorboard", "tensorboardX", "boto3", "botocore", "requests", "fsspec",
    "tokenizers", "transformers.tokenization", "pytest", "torch.utils.tensorboard",
    "torch.utils.hooks", "torch.profiler", "torch.cuda", "torch._dynamo", "torch.distributed",
    "torch.autograd", "logging", "threading", "thread", "multiprocessing", "concurrent", "asyncio",
    "subprocess", "socket", "tempfile", "csv", "sqlite3", "datetime", "time", "re", "os", "weakref",
    "contextlib", "functools", "unittest", "cProfile", "mmap", "zipfile", "tarfile",
)  # fmt: skip
TABLES = ("pandas", "pyarrow", "polars")  # whose insides are not Python's
CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)


class Graph:
    """The objects that the roots reach, each under the names that lead to it.

    `sets` are the run's data sets. `saved` is what other parts of the state hold: the trained
    modules with their weights, the optimizers and the schedulers. `running` is the code of frames
    whose variables are among the roots.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        sets: Sequence[object],
        saved: Sequence[object],
        running: Sequence[types.CodeType] = (),
    ) -> None:
        given = list(roots.values())
        self._usage = usage_in(walk([*given, *sets], into_libraries=True))
        self._named = names_used(given, sets)
        for code in running:
            self._usage.add(usage_of(code))
            self._named |= usage_of(code).named
        self._sets, self._of_data = set(map(id, sets)), set(map(id, walk(sets, False)))
        modules = [each for each in saved if isinstance(each, nn.Module)]
        weights = [t for each in modules for t in (*each.parameters(), *each.buffers())]
        self._saved = {id(each) for each in (*saved, *weights)}
        self._saved |= {id(layer) for each in modules for layer in each.modules()}
        self._memory = set(map(memory_of, weights))
        self._digests: dict[int, object] = {}
        self.root = Table(roots, dict(roots))
        self.classes: dict[str, type] = {}  # by their names, once one has been looked up
        self.nodes: dict[int, Node] = {}
        self.nodes = self.explore([self.root], {})

    def explore(self, starts: Iterable[Node], known: Mapping[int, Node]) -> dict[int, Node]:
        """Returns the nodes that those reach now, other than the graph's own and the `known`."""
        found: dict[int, Node] = {}
        is_first = not self.nodes
        waiting = collections.deque((node, 0) for node in starts)
        while waiting:
            node, depth = waiting.popleft()
            for name, value in self._members(node):
                key = id(value.value if isinstance(value, Variables) else value)
                child = self.nodes.get(key) or known.get(key) or found.get(key)
                if child is None:
                    child = value if isinstance(value, Variables) else self.node_of(value, node)
                    child.path, found[key] = (*node.path, name), child
                    if (below := depth + _is_of_library(child)) <= MAX_LIBRARY_DEPTH:
                        waiting.append((child, below))
                elif is_first and isinstance(child, Variables) and child.include(value):
                    waiting.append((child, depth))
                if is_first:
                    node.edges[name] = child
            if len(found) > MAX_NODES:
                raise InputError(
                    f"the recipe holds more than {MAX_NODES:,} objects, as in "
                    f"{shown(node.path)}, which are too many to follow. Keep them in an object "
                    "with a state_dict and a load_state_dict."
                )
        return found

    def find(self, path: Sequence[str]) -> Node | None:
        """Returns what those names led to at the start."""
        node: Node | None = self.root
        for name in path:
            node = node.edges.get(name) if node else None
        return node

    def has_newer(self, node: Node) -> bool:
        """Tells whether the node holds an object that has been made since the start."""
        return any(id(value) not in self.nodes for _, value in self._members(node))

    def is_read_by_data(self, value: object) -> bool:
        return id(value) in self._of_data or self.is_data_set(value)

    def is_view(self, array: Tensor | np.ndarray) -> bool:
        """Tells whether it shares its memory with a trained module's weight."""
        return memory_of(array) in self._memory

    def node_of(self, value: object, holder: Node | None = None) -> Node:
        """Returns a new node of the class that fits."""
        kind = type(value)
        if isinstance(value, Tensor | np.ndarray):
            if not is_plain_array(value) or self.is_view(value):
                return Node(value)
            is_weight = holder is not None and holder.path[-1:] in (("_parameters",), ("_buffers",))
            is_trained = id(value) in self._saved
            is_fixed = isinstance(value, np.ndarray) and not value.flags.writeable
            return Node(value) if is_trained or is_fixed else Array(value, is_weight)
        if isinstance(value, Generator):
            is_fixed = value is torch.default_generator or isinstance(value, random.SystemRandom)
            return Node(value) if is_fixed else Draws(value)
        if isinstance(value, type) and is_users_class(value) and not issubclass(value, enum.Enum):
            return Variables(value, self._class_variables(value))
        if isinstance(value, (*CODE, types.ModuleType, enum.Enum, tuple)) or is_tool(value):
            return Node(value)
        if is_table(value) or type(value).__module__ == "typing" or isinstance(value, PurePath):
            return Node(value)
        if isinstance(value, dict):
            return Table(value, value)
        if isinstance(value, list | collections.deque | set):
            return Items(value)
        if id(value) in self._saved and not isinstance(value, nn.Module | Optimizer):
            return Node(value)
        if _speaks_for_itself(value):
            return Delegate(value)  # type: ignore[arg-type]
        if isinstance(value, Iterator) and not is_users_class(kind):
            return Opaque(value)
        if isinstance(table := getattr(value, "__dict__", None), dict):
            return Table(value, table)
        slots = [name for each in kind.__mro__ for name in vars(each).get("__slots__", ())]
        return Variables(value, slots) if slots and is_users_class(kind) else Node(value)

    def is_state(self, node: Node, key: object, value: object) -> bool:
        """Is false for a variable that another part saves, and for a record or a cache."""
        holder = node.value
        if not isinstance(key, str):
            return True
        is_container = isinstance(value, list | dict | set | collections.deque)
        if is_container and "cache" in key.lower():
            return False
        if isinstance(holder, dict) and not isinstance(node, Variables):
            return True
        if isinstance(holder, nn.Module):
            is_derived = any(f"{key}_{end}" in holder._parameters for end in ("orig", "v"))
            if key in MODULE_HOOKS or is_derived or isinstance(value, torch.ScriptMethod):
                return False
            if key in REGISTRIES or key == "_modules":
                return key == "_modules" or id(holder) not in self._saved
        elif isinstance(holder, Optimizer):
            if key.startswith("_optimizer_") or key in ("step", "_opt_called", "_step_count"):
                return False
            if key in OPTIMIZERS_OWN:
                return id(holder) not in self._saved
        elif self.is_data_set(holder):
            return key in self._named
        elif isinstance(holder, Callback) and key in names_in_state_dict(holder):
            return self.is_data_set(value)
        elif isinstance(holder, queue.Queue):
            return key == "queue"
        is_record = (is_container or isinstance(value, Tensor)) and key not in self._usage.read
        is_record = is_record and key in self._usage.written and id(value) not in self._of_data
        return not (is_record and (isinstance(node, Variables) or _is_all_users(type(holder))))

    def is_edited_within(self, node: Node) -> bool:
        """Tells whether some items of nested data differ from when this was first asked."""
        if not (isinstance(node, Table | Items) and is_data(node.value)):
            return False
        try:  # a list's first items, wherever they are by now
            items = node.first if isinstance(node, Items) and node.first else node.value
            digest = digest_of([_some_of(items, PROBED_ITEMS)])
        except (RecursionError, TypeError, ValueError, RuntimeError):
            return False
        return self._digests.setdefault(id(node.value), digest) != digest

    def _members(self, node: Node) -> Iterator[tuple[str, object]]:
        for name, value in self._held_by(node):
            if not (type(value) in SCALARS or isinstance(value, np.generic)):
                yield name, value

    def _held_by(self, node: Node) -> Iterator[tuple[str, object]]:
        value = node.value
        if is_data(value) and not isinstance(node, Variables):
            return
        if isinstance(node, Table):
            for number, (key, member) in enumerate(node.take().items()):
                if type(member) not in SCALARS and self.is_state(node, key, member):
                    yield str(key) if type(key) in SCALARS else f"#{number}", member
            if isinstance(value, type):
                yield from self._code_of(value)
            elif not isinstance(value, dict | types.CellType):
                yield "__class__", type(value)
            if isinstance(value, nn.Module | Optimizer):
                yield from _hooks_of(value)
        elif isinstance(value, list | tuple | collections.deque):
            yield from ((str(number), item) for number, item in enumerate(value))
        elif isinstance(value, types.FunctionType):
            yield from self._variables_of(value)
        elif isinstance(value, types.MethodType):
            yield from (("__self__", value.__self__), ("__func__", value.__func__))
        elif isinstance(value, functools.partial):
            yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
        elif isinstance(value, types.ModuleType):
            names = sorted(self._named & vars(value).keys())
            if (path := getattr(value, "__file__", None)) and is_users_file(path):
                yield "__globals__", Variables(vars(value), names)
            else:  # so that a checkpoint can refer to a function that the recipe names
                members = ((name, vars(value)[name]) for name in names)
                yield from (p for p in members if isinstance(p[1], (*CODE[:3], types.ModuleType)))
        elif isinstance(value, enum.EnumMeta):
            yield from value.__members__.items()
        elif isinstance(value, enum.Enum) or isinstance(node, Delegate):
            yield "__class__", type(value)

    def _variables_of(self, function: types.FunctionType) -> Iterator[tuple[str, object]]:
        code = function.__code__
        is_users = is_users_file(code.co_filename)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            variable = Variables(cell, [name])
            if is_users:
                yield f"__cell {name}__", variable
            else:  # a decorator
                yield from (p for p in variable.take().items() if callable(p[1]))
        if is_users:
            usage, known = usage_of(code), function.__globals__
            names = sorted(usage.written | (usage.read & known.keys()))
            yield "__globals__", Variables(known, (n for n in names if not n.startswith("__")))
            yield "__defaults__", function.__defaults__

    def _class_variables(self, kind: type) -> list[str]:
        own = (name for name, member in vars(kind).items() if not _functions_in(member))
        return sorted(name for name in own if name in self._named and not name.startswith("__"))

    def _code_of(self, kind: type) -> Iterator[tuple[str, object]]:
        is_data_set = issubclass(kind, Dataset) or hasattr(kind, "__getitem__")
        is_data_set = is_data_set and id(kind) in self._of_data
        for name, member in vars(kind).items():
            if not is_data_set or is_called(name, self._named):
                for number, function in enumerate(_functions_in(member)):
                    yield f"__method {name} {number}__", function
        yield from ((f"__base {n}__", each) for n, each in enumerate(kind.__bases__))

    def is_data_set(self, value: object) -> bool:
        return isinstance(value, Dataset) or id(value) in self._sets


def shown(path: Path) -> str:
    """Returns a variable's name as its user would write it."""
    variables = [n for n, name in enumerate(path) if name.startswith(("__cell", "__globals"))]
    names = path[variables[-1] :] if variables else path
    return ".".join(name for name in names if name != "_modules" and not name.startswith("__"))


def is_tool(value: object) -> bool:
    """Tells a logger, a file, a lock, a progress bar or the like, which is never state."""
    if isinstance(value, io.IOBase | torch.device | BaseException):
        return True
    if isinstance(value, types.FunctionType | types.MethodType):
        return str(value.__module__).startswith("ray_ddp.")
    if isinstance(value, (*CODE, dict, list, tuple, nn.Module)):
        return False
    return _is_tool_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _is_tool_class(kind: type) -> bool:
    if issubclass(kind, Callback | Dataset | Optimizer):
        return False
    homes = [str(each.__module__).lstrip("_") for each in kind.__mro__ if not is_users_class(each)]
    prefixes = tuple(f"{name}{mark}" for name in TOOLS for mark in "._")
    homes = [f"{home}." for home in homes if home != "ray_ddp.data.transforms"]
    return kind is object or any(home.startswith(prefixes) for home in homes)


def is_table(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in TABLES


def is_plain_array(value: Tensor | np.ndarray) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufcU"
    is_dense = value.layout is torch.strided and not (value.is_meta or value.is_quantized)
    return type(value) in _plain_types(value.device) and is_dense and not value.is_nested


@functools.cache
def _plain_types(device: torch.device) -> tuple[type, ...]:
    return nn.Parameter, type(torch.empty(0, device=device))  # a device may have its own


def names_in_state_dict(callback: Callback) -> set[str]:
    """Returns what the callback's own `state_dict` and `load_state_dict` name."""
    kind = type(callback)
    return usage_in([inspect.unwrap(kind.state_dict), inspect.unwrap(kind.load_state_dict)]).named


def _speaks_for_itself(value: object) -> bool:
    """Torch's own classes are followed as any object is, since they may be made anew."""
    if isinstance(value, nn.Module | Optimizer | LRScheduler | Callback | IterableDataset):
        return False
    return all(callable(getattr(type(value), n, None)) for n in ("state_dict", "load_state_dict"))


def _some_of(value: object, count: int, depth: int = 0) -> object:
    """Returns about that many items from all over a container, and fewer of each of those."""
    if not isinstance(value, dict | list | tuple | collections.deque):
        return value
    items: Iterable[object] = value.values() if isinstance(value, dict) else value
    stop = None if depth < PROBED_DEPTH else 0
    some = itertools.islice(items, 0, stop, 1 + len(value) // count)
    return [len(value), *(_some_of(each, count // 2 or 1, depth + 1) for each in some)]


def _hooks_of(holder: nn.Module | Optimizer) -> Iterator[tuple[str, object]]:
    tables = {name: each for name, each in vars(holder).items() if name.endswith("_hooks")}
    for name, parameter in getattr(holder, "_parameters", {}).items():
        tables[name] = getattr(parameter, "_backward_hooks", None)
    for name, table in tables.items():
        if table and isinstance(table, dict):
            own = (hook for hook in table.values() if not is_tool(hook))
            yield from ((f"__hook {name} {number}__", hook) for number, hook in enumerate(own))


def _functions_in(member: object) -> list[object]:
    if isinstance(member, property):
        return [each for each in (member.fget, member.fset) if each]
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    return [member] if isinstance(member, types.FunctionType) else []


def _is_of_library(node: Node) -> bool:
    is_object = type(node) is Table and not isinstance(node.value, dict | nn.Module)
    return is_object and not is_users_class(type(node.value))


def _is_all_users(kind: type) -> bool:
    """Is false for a class with a library's methods, which may read any of its attributes."""
    return all(
        each in (object, nn.Module, Callback) or is_users_class(each) for each in kind.__mro__
    )


def memory_of(value: Tensor | np.ndarray) -> int:
    """Returns a number that is the same for a tensor and its views."""
    held = value.base if isinstance(value, np.ndarray) else value
    if isinstance(held, Tensor) and is_plain_array(held) and held.numel():
        return storage_address(held) or id(value)
    return id(value)
