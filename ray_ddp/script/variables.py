"""A script's variables, and all that has changed in the objects that they reach, as state."""

import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ray_ddp.callback import StateDict
from ray_ddp.data.streams.digest import Digest, digest_of
from ray_ddp.engine.extra_state import ExtraState
from ray_ddp.engine.tracking.aliases import Aliases
from ray_ddp.engine.tracking.decoding import Decoder, Missing
from ray_ddp.engine.tracking.encoding import Encoder, Unsaveable
from ray_ddp.engine.tracking.graph import CODE, SCALARS, is_table, is_tool, shown
from ray_ddp.engine.tracking.nodes import ABSENT, Array, Content, Draws, Items, Node, Table
from ray_ddp.script.registry import Registry
from ray_ddp.script.scattered import ScatteredTensor
from ray_ddp.script.sources import describe_data, is_same_data
from ray_ddp.script.updates import held_state
from ray_ddp.utils.reachable import MAX_LOOSE_BYTES, is_data, is_users_class

Values = Mapping[str, object]
Contents = Sequence[tuple[Node, Content]]
DATA_BYTES = 64 << 10  # a larger array that never changes is taken for data
HELD_BYTES = 64 << 20  # of an array or a list that a sampler may shuffle in place
STATE = "run.state"


class Entry(NamedTuple):
    """The variables as a loop began. A resume comes by there again, and so makes them anew."""

    values: Values
    digests: Mapping[str, Digest]  # of the large arrays

    @classmethod
    def of(cls, values: Values) -> "Entry":
        return cls(values, {n: digest_of([v]) for n, v in values.items() if _is_large(v)})


class Variables:
    """Make it as the first loop begins. Up to there a resume makes all objects as they were."""

    def __init__(
        self,
        first: Values,
        running: Sequence[types.CodeType],
        registry: Registry,
        device: torch.device,
        hyperparameters: Values,
    ) -> None:
        self._first, self._registry, self._device = first, registry, device
        named = {f"the script's {name}": each for name, each in registry.named.items()}
        sets = [each.dataset if isinstance(each, DataLoader) else each for each in first.values()]
        sets = [each for each in sets if isinstance(each, Dataset)]
        streams = [type(each) for each in sets if isinstance(each, IterableDataset)]
        methods = (m for kind in streams if is_users_class(kind) for m in vars(kind).values())
        running = [*running, *(m.__code__ for m in methods if isinstance(m, types.FunctionType))]
        saved = [registry.trained, *registry.named.values()]
        self._objects = ExtraState({**first, **named}, sets, saved, device, running)
        self._objects.initial.add_settings(hyperparameters)
        self._graph, self.lost = self._objects.graph, dict[str, str]()
        self._aliases = Aliases(registry.trained, registry.optimizers.named, held_state)
        nodes = self._graph.nodes.values()
        for node in nodes:
            registry.refuse_unregistered(shown(node.path), node.value)
        self.generators = {repr(node.path): node for node in nodes if isinstance(node, Draws)}
        found = {name: describe_data(value) for name, value in first.items()}
        self.data = {name: each for name, each in found.items() if each}
        held = {name: self._graph.nodes.get(id(value)) for name, value in first.items()}
        self._arrays = {
            name: (each, digest_of([each.value]))
            for name, each in held.items()
            if isinstance(each, Array) and each.cost > DATA_BYTES
        }

    def was_there(self, value: object) -> bool:
        """Tells whether the object is older than the first loop."""
        return id(value) in self._graph.nodes

    def other_data(self, data: Mapping[str, StateDict]) -> list[str]:
        """Names the loaders and data sets that are not those of another `data`."""
        return [
            n for n in data.keys() & self.data.keys() if not is_same_data(data[n], self.data[n])
        ]

    def changed_data(self, state: StateDict) -> list[str]:
        """Names the data that is not what it was in the launch that saved the state."""
        arrays = state["arrays"].keys() & self._arrays.keys()
        other = [n for n in arrays if not self._arrays[n][1].matches(Digest(*state["arrays"][n]))]
        return sorted([*self.other_data(state["data"]), *other])

    def overwritten_by(self, state: StateDict) -> str:
        """Describes a new initial value that a parent's state would replace, if there is one."""
        own = [each for each in state.get("derived", []) if not each[0].startswith(STATE)]
        return self._objects.initial.overwritten_by(own)

    def encode(self, sets: Mapping[str, tuple[Values, Entry | None]]) -> StateDict:
        """Returns the state, with these sets of variables, and fills `lost`.

        The first set is the present one. Of a set without an entry, it leaves out what it cannot
        save.
        """
        encoder, lost = Encoder(self._graph, {}, (), self._aliases), dict[str, str]()
        with self._aliases.naming():
            encoded = {
                title: dict(self._encoded(encoder, values, entry, lost))
                for title, (values, entry) in sets.items()
            }
            changes = self._objects.encode(encoder).get("changes", [])
        lost |= {
            name: why for name, why in self._objects.lost.items() if not name.startswith(STATE)
        }
        self.lost = lost
        arrays = {n: tuple(d) for n, (node, d) in self._arrays.items() if not node.has_changed}
        return {
            "sets": encoded,
            "changes": changes,
            "objects": encoder.objects,
            "lost": list(lost),
            "data": self.data,
            "arrays": arrays,
            "derived": self._objects.initial.derived(next(iter(sets.values()))[0]),
        }

    def decode(
        self, state: StateDict, present: Values, whole: str = ""
    ) -> tuple[dict[str, Values], list[str]]:
        """Restores the objects. Returns the sets, and the names of what is missing.

        The large arrays that were left out of the set `whole` must be among the `present` ones.
        """
        decoder = Decoder(self._graph, state["objects"], self._device, True, self._aliases)
        missing = [*state["lost"], *self._objects.decode(state, decoder, True)]
        sets: dict[str, Values] = {}
        for title, variables in state["sets"].items():
            sets[title] = values = {}
            for name, (kind, encoded) in variables.items():
                own = present.get(name, ABSENT)
                if kind == "first":
                    values[name] = self._first.get(name, ABSENT)
                elif kind == "remade":
                    if title == whole and not digest_of([own]).matches(Digest(*encoded)):
                        missing.append(name)
                else:
                    try:
                        values[name] = decoder.variable(encoded, own if kind == "holes" else ABSENT)
                    except Missing:
                        missing.append(name)
            sets[title] = {name: value for name, value in values.items() if value is not ABSENT}
        return sets, [name for name in missing if not name.startswith(STATE)]

    def contents(self, objects: Iterable[object]) -> Contents:
        """Returns shallow copies of those that it follows, and of the lists in their lists."""
        nodes = filter(None, (self._graph.nodes.get(id(each)) for each in objects))
        held = [n for n in nodes if isinstance(n, Table | Items | Array) and n.cost <= HELD_BYTES]
        outer = (n.value for n in held if isinstance(n, Items) and is_data(n.value))
        inner = [Items(each) for items in outer for each in items if type(each) is list]
        return [(node, node.take()) for node in (*held, *inner)]

    def encode_earlier(self, contents: Contents) -> StateDict | None:
        """Returns what the objects held then, if they have changed since."""
        changed = [(node, was, node.take()) for node, was in contents if not node.holds(was)]
        if not changed:
            return None
        encoder, paths = Encoder(self._graph, {}, ()), {n.path for n, _ in contents if n.path}
        try:
            for node, was, _ in changed:
                node.put(was)
            changes = self._objects.encode(encoder).get("changes", [])
        finally:
            for node, _, now in changed:
                node.put(now)
        tables = [node.path for node, _, _ in changed if isinstance(node, Table)]
        own = [each for each in changes if each["path"] in paths]
        return {"changes": own, "objects": encoder.objects, "tables": tables}

    def decode_earlier(self, state: StateDict | None) -> None:
        if state:
            for node in filter(None, map(self._graph.find, state["tables"])):
                node.put(node.first)  # only what differs from that is among the changes
            decoder = Decoder(self._graph, state["objects"], self._device, True)
            self._objects.decode(state, decoder, True)

    def _encoded(
        self, encoder: Encoder, values: Values, entry: Entry | None, lost: dict[str, str]
    ) -> Iterator[tuple[str, tuple[str, object]]]:
        for name, value in values.items():
            first = self._first.get(name, ABSENT)
            if value is first or (type(value) is type(first) in SCALARS and value == first):
                yield name, ("first", None)
                continue
            if not isinstance(value, nn.Module):  # a copy of the model is saved as it is
                self._registry.refuse_unregistered(name, value)
            is_remade = entry is None or entry.values.get(name, ABSENT) is value
            if alias := not self.was_there(value) and self._aliases.name(value):
                yield name, ("whole", alias)
                continue
            if not self.was_there(value) and (is_tool(value) or (is_remade and _is_fixed(value))):
                continue
            if is_remade and _is_large(value):
                if entry is None:
                    continue
                if entry.digests[name] == digest_of([value]):
                    yield name, ("remade", tuple(entry.digests[name]))
                    continue
            try:
                holes, encoded = encoder.holes, encoder.variable(name.rpartition(".")[2], value)
                yield name, ("whole" if holes == encoder.holes else "holes", encoded)
            except Unsaveable as error:
                if entry:
                    lost[name] = str(error)


def _is_fixed(value: object) -> bool:
    """Tells code and data, which a loop reads and does not change."""
    return isinstance(value, (*CODE, types.ModuleType, DataLoader, Dataset)) or is_table(value)


def _is_large(value: object) -> bool:
    return (
        isinstance(value, Tensor | np.ndarray)
        and not isinstance(value, ScatteredTensor)
        and value.nbytes > MAX_LOOSE_BYTES
    )
