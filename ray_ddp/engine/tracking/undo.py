"""Copies the tracked objects before a step, so that one which is cut short can be taken back."""

import itertools
import operator
from dataclasses import dataclass, field

from torch import Tensor

from ray_ddp.engine.tracking.graph import Graph
from ray_ddp.engine.tracking.nodes import (
    LEAF_BYTES,
    Array,
    Content,
    Delegate,
    Items,
    Node,
    Opaque,
    Table,
)

SMALL_BYTES = 16 << 10  # a node that costs no more is copied at each step, changed or not
SWITCHES = frozenset([bool, int, float, str, type(None)])
MAX_NEWER = 50  # objects that are walked again at each step
KEPT_BYTES = 64 << 20  # of arrays whose first values are kept, to go back to


@dataclass
class Snapshot:
    copied: list[Node]
    contents: list[Content]
    stamps: list[tuple[Node, object]] = field(default_factory=list)  # of those that were too large

    @property
    def is_whole(self) -> bool:
        return not self.stamps


class Watch:
    """Knows which nodes have changed, and which objects have been made since the start."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.own = list(filter(_can_change, graph.nodes.values()))
        self.later: dict[int, Node] = {}
        room = KEPT_BYTES
        for node in self.own:
            is_kept = isinstance(node, Array) and not node.is_weight and node.cost <= room
            node.first, room = node.take() if is_kept else node.mark(), room - is_kept * node.cost
            graph.is_edited_within(node)
        self._small: list[Node] = []
        self._last: list[Content] = []  # of the small nodes, at the latest snapshot
        self._parents: dict[Node, None] = {}  # which hold newer objects
        self._stamps: dict[Node, object] = {}  # of each node when it was found
        self._adopt()

    def refresh(self) -> None:
        """Compares every node with its first content, and finds the newer objects."""
        for node in self._nodes:
            if not node.has_changed and self._differs(node):
                node.has_changed = True
                if isinstance(node, Array) and node.stamp() == self._stamps[node]:
                    node.is_versioned = False  # it is edited through `.data` or numpy
        self._adopt()

    def snapshot(self, room: float, looks: bool, copies_all: bool = False) -> Snapshot:
        """Copies what is small, and within `room` bytes what is known to change.

        If it `looks`, it also finds objects that have been made since the last `refresh`.
        """
        if looks and not self._is_as_last():
            for node, content in zip(self._small, self._last, strict=True):
                if isinstance(node, Table | Items) and not node.holds(content):
                    node.has_changed = True
                    if self._graph.has_newer(node):
                        self._parents[node] = None
        newer = self._graph.explore(self._parents, self.later) if self._parents else {}
        if len(newer) > MAX_NEWER:
            newer = {}
            self._adopt()
        self._last = self._take_small()
        if not (self._large or newer):
            return Snapshot(self._small, self._last)
        snapshot = Snapshot(list(self._small), list(self._last))
        for node in (*self._large, *filter(_can_change, newer.values())):
            stamp = node.stamp()
            node.has_changed |= stamp != self._stamps.get(node, node)
            is_wanted = (node.has_changed or copies_all) and not isinstance(node, Opaque)
            if is_wanted and (cost := node.cost + LEAF_BYTES) <= room:
                room -= cost
                snapshot.copied.append(node)
                snapshot.contents.append(node.take())
            else:
                snapshot.stamps.append((node, stamp))
        return snapshot

    def switches(self) -> set[tuple[int, str, bool | str]]:
        """Returns each named word, and for each named flag or number whether it is 0."""
        return {
            (id(node), key, value if type(value) is str else not value)
            for node in self._small
            if isinstance(node, Table)
            for key, value in node.take().items()
            if type(value) in SWITCHES and type(key) is str and not key.startswith("_")
            if type(value) is not str or value.isidentifier()
        }

    def put_back(self, snapshot: Snapshot) -> bool:
        """Returns False if something that was not copied has changed, or may have."""
        for node, content in zip(snapshot.copied, snapshot.contents, strict=True):
            if not node.holds(content):
                node.put(content)
        nodes = [*snapshot.copied, *(node for node, _ in snapshot.stamps)]
        known = {id(node.value): node for node in nodes}
        unseen = self._graph.explore(filter(_is_container, nodes), known)
        return not any(map(_can_change, unseen.values())) and all(
            _is_back(node, stamp) for node, stamp in snapshot.stamps
        )

    def _take_small(self) -> list[Content]:
        return [*map(dict.copy, self._dicts), *(node.take() for node in self._others)]

    def _is_as_last(self) -> bool:
        count, flat = len(self._dicts), itertools.chain.from_iterable
        now, last = (flat(map(dict.values, each)) for each in (self._dicts, self._last[:count]))
        others = zip(self._others, self._last[count:], strict=True)
        return (
            list(map(len, self._dicts)) == list(map(len, self._last[:count]))
            and all(map(operator.is_, now, last))
            and all(node.holds(content) for node, content in others if _is_container(node))
        )

    def _differs(self, node: Node) -> bool:
        return not node.holds(node.first) or self._graph.is_edited_within(node)

    def _adopt(self) -> None:
        changed = [node for node in self.own if node.has_changed and _is_container(node)]
        found = self._graph.explore(changed, {})
        self.later = {key: self.later.get(key, node) for key, node in found.items()}
        for key, node in found.items():
            if self.later[key] is node:
                node.first = node.mark()
        self._nodes = [*self.own, *filter(_can_change, self.later.values())]
        self._stamps = {node: self._stamps.get(node, node.stamp()) for node in self._nodes}
        small = list(filter(_is_small, self._nodes))
        # Most are the plain dicts of layers, which are copied and compared without Python's loop.
        plain = [node for node in small if type(node) is Table and type(node.table) is dict]
        self._dicts, is_plain = [node.table for node in plain], set(plain).__contains__
        self._others = list(itertools.filterfalse(is_plain, small))
        self._small = [*plain, *self._others]
        self._large = [node for node in self._nodes if not _is_small(node)]
        self._last = self._take_small()
        hot = (node for node in self._nodes if node.has_changed and _is_container(node))
        self._parents = dict.fromkeys(filter(self._graph.has_newer, hot))


def _is_back(node: Node, stamp: object) -> bool:
    if node.has_changed:
        return stamp is not None and node.stamp() == stamp
    if node.stamp() != stamp and isinstance(node.first, Tensor):  # this was its first change
        node.put(node.first)
    return node.holds(node.first)


def _is_small(node: Node) -> bool:
    is_slow = isinstance(node, Delegate | Opaque) or isinstance(node.value, Tensor)
    return not is_slow and node.cost <= SMALL_BYTES


def _can_change(node: Node) -> bool:
    return type(node) is not Node


def _is_container(node: Node) -> bool:
    return isinstance(node, Table | Items)
