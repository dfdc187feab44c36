"""Decides which of Ray's workers runs which rank. It reads no clock itself."""

import collections
import math

from ray_ddp.launch.control.detector import SETUP_SILENCE
from ray_ddp.launch.control.messages import Agent, Assignment

SUSPECTED_SECONDS = 70  # for Ray to find that a lost worker's node is dead, if it is


class Group:
    """One set of workers, which serves one attempt after another while `least` are left.

    Without `least` it needs all. It adds to `faulty_nodes`, whose workers get no rank.
    """

    def __init__(self, number: int, size: int, least: int | None, faulty_nodes: set[str]) -> None:
        self.number, self.size, self.faulty_nodes = number, size, faulty_nodes
        self._least = least or size
        self._agents: dict[int, Agent] = {}
        self._awaited = set(range(size))  # until they are idle
        self._lost: dict[int, float] = {}  # while the group was at work, and when
        self._silent: set[int] = set()  # those of them whose hosts stopped answering
        self._connected: set[int] = set()
        self._assignments: dict[int, Assignment] = {}
        self._deadline = math.inf

    @property
    def is_assigned(self) -> bool:
        return bool(self._assignments)

    @property
    def assigned(self) -> int:
        return len(self._assignments)

    @property
    def has_agents(self) -> bool:
        return bool(self._connected)

    def assignment(self, worker: int) -> Assignment | None:
        return self._assignments.get(worker)

    def host_of(self, worker: int) -> str:
        return self._agents[worker].host

    def note_idle(self, agent: Agent, after: int, attempt: int) -> None:
        self._agents[agent.worker] = agent
        self._connected.add(agent.worker)
        if after == attempt or not self.is_assigned:  # or else its new rank is on the way
            self._awaited.discard(agent.worker)

    def note_gone(self, worker: int) -> None:
        self._connected.discard(worker)

    def lose(self, worker: int, now: float, is_silent: bool) -> bool:
        """Tells whether that is news."""
        is_new = worker not in self._lost
        self._lost.setdefault(worker, now)
        self._silent.update([worker] * is_silent)
        self._awaited.discard(worker)
        return is_new

    def leave_out(self, node: str) -> bool:
        """Gives the node's workers no further rank, if enough others are left. Tells if so."""
        has_enough = len(self._members(self.faulty_nodes | {node})) >= self._least
        self.faulty_nodes.update([node] * has_enough)
        return has_enough

    def release(self, now: float) -> None:
        """Call when an attempt has failed, and the group is to serve another."""
        self._assignments, self._deadline = {}, now + SETUP_SILENCE

    def is_ready(self, now: float) -> bool:
        """Tells whether `assign` is due: no agent that matters has a rank at work."""
        is_hopeless = self.size - len(self._lost) < self._least
        return is_hopeless or not self._awaited or now > self._deadline

    def assign(self, now: float) -> bool:
        """Gives the idle workers their ranks. Returns False if they are too few."""
        if self.size - len(self._lost) >= self._least:
            for worker in list(self._awaited):  # with a frozen host or an unkillable rank
                self.lose(worker, now, is_silent=True)
        members = self._members(self.faulty_nodes)
        if len(members) < self._least:  # a faulty node's check will say what is wrong with it
            members = self._members(set())
        if len(members) < self._least:
            return False
        local_sizes = collections.Counter(agent.node for agent in members)
        before = collections.Counter[str]()
        for rank, agent in enumerate(members):
            place = rank, len(members), before[agent.node], local_sizes[agent.node]
            self._assignments[agent.worker] = Assignment(*place)
            before[agent.node] += 1
        self._awaited = set(self._assignments)
        return True

    def lost_nodes(self) -> set[str]:
        return {self._agents[worker].node for worker in self._lost.keys() & self._agents.keys()}

    def vanished(self, now: float) -> list[Agent]:
        """Returns the agents of silent hosts, which Ray may still take for alive."""
        silent = sorted(self._silent & self._agents.keys())
        return [self._agents[n] for n in silent if now - self._lost[n] < SUSPECTED_SECONDS]

    def note_answers(self, nodes: set[str]) -> None:
        self._silent -= {n for n, agent in self._agents.items() if agent.node in nodes}

    def _members(self, without: set[str]) -> list[Agent]:
        left = (agent for worker, agent in sorted(self._agents.items()) if worker not in self._lost)
        return [agent for agent in left if agent.node not in without]
