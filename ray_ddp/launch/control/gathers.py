"""Gathers through the coordinator, in which a rank gets only the values that it asks for."""

import collections
from collections.abc import Collection

from ray_ddp.launch.control.messages import Join, Post


class Gathers:
    """Those of one attempt."""

    def __init__(self) -> None:
        self.ended = 0
        self._open: dict[str, dict[int, tuple[str, Post]]] = {}  # with each rank's host
        self._results: dict[int, dict[str, list[object] | None]] = {}

    def add(self, joined: Join, post: Post, size: int) -> None:
        posts = self._open.setdefault(post.name, {})
        posts[joined.rank] = joined.host, post
        if len(posts) < size:
            return
        by_host = collections.defaultdict(list)
        for rank in range(size):
            by_host[posts[rank][0]].append(rank)
        for rank, (host, own) in self._end(post.name).items():
            sources = by_host[host] if own.sources is None else own.sources
            values = [posts[source][1].value for source in sources]
            self._results.setdefault(rank, {})[post.name] = values

    def give_up_unless(self, expected: Collection[int], size: int) -> None:
        """Ends, without values, the gathers that wait for any rank but those."""
        for name, posts in list(self._open.items()):
            if len({*posts, *expected}) < size:
                for rank in self._end(name):
                    self._results.setdefault(rank, {})[name] = None

    def take(self, rank: int) -> dict[str, list[object] | None]:
        """Returns the results that the rank has not yet had."""
        return self._results.pop(rank, {})

    def _end(self, name: str) -> dict[int, tuple[str, Post]]:
        self.ended += 1
        return self._open.pop(name)
