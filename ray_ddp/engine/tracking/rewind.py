"""Lets a resume in the same process find the recipe's objects as a new process would."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

from torch import nn
from torch.optim import Optimizer

from ray_ddp.engine.tracking.nodes import ABSENT, Array, Content, Draws, Items, Node, Table

# Of the latest run alone: each node, how the run left it, and which of a table's keys it changed.
_latest: dict[str, list[tuple[Node, Content, list[object]]]] = {}


def remember(run: str, nodes: Iterable[Node], committed: Mapping[Node, Content]) -> None:
    """Notes what the run has changed. `committed` has the contents before a step that failed.

    What only that step changed stays, such as a note that it has been tried.
    """
    _latest.clear()
    changes = _latest[run] = []
    for node in nodes:
        can_be_put = isinstance(node, Table | Items | Draws) or (
            isinstance(node, Array) and not isinstance(node.first, tuple)
        )
        if (
            not can_be_put
            or isinstance(node.value, nn.Module | Optimizer)
            or node.holds(node.first)
        ):
            continue
        left, keys = node.mark(), []
        last = committed.get(node, left)
        if isinstance(node, Table):
            keys = [k for k in {**node.first, **last} if _differs(k, node.first, last)]
        elif isinstance(node, Items) and Items(last).holds(node.first):
            continue
        node.edges = {}  # which would keep the model in memory
        changes.append((node, left, keys))


def forget() -> None:
    _latest.clear()


@contextlib.contextmanager
def rewound(run: str) -> Iterator[None]:
    """Undoes what the latest launch changed, if it was of this run and nothing has since.

    If the block trains nothing, the changes come back.
    """
    changes, contents = _latest.get(run, []), []
    if not changes:
        _latest.clear()
    for node, left, keys in changes:
        contents.append(node.take())
        if isinstance(node, Table):
            for key in keys:
                if not _differs(key, left, contents[-1]):
                    node.set(key, node.first.get(key, ABSENT))
        elif node.holds(left):
            node.put(node.first)
    try:
        yield
    finally:
        if _latest.get(run) is changes:
            for (node, _, _), content in zip(changes, contents, strict=True):
                node.put(content)


def _differs(key: object, one: Mapping[object, object], other: Mapping[object, object]) -> bool:
    return one.get(key, ABSENT) is not other.get(key, ABSENT)
