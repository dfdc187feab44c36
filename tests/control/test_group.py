"""Attempts on the same workers, decided by the state machine alone."""

import pytest

from ray_ddp import InputError, TrainingError
from ray_ddp.errors import GpuFailure
from ray_ddp.events import RunOutcome, StopReason
from ray_ddp.launch.control.coordinator import State
from ray_ddp.launch.control.messages import (
    Agent,
    Assignment,
    Bug,
    Failure,
    Idle,
    Join,
    WorkersFailed,
    WorkersStarted,
)
from tests.control.test_coordinator import RETRY, Launch, started


class OnAgents(Launch):
    def __init__(self, nodes, **policy):
        super().__init__(**policy)
        self.group, self.attempt = self.coordinator.handle(WorkersStarted(len(nodes))).attempt, 0
        self.agents = [Agent(self.group, n, node, node) for n, node in enumerate(nodes)]
        self.go_on()

    def go_on(self, step=0, kept=False, crash=None):
        """All agents that are left get idle, and start the ranks that they are then given."""
        for agent in self.agents:
            self.coordinator.handle(Idle(agent, self.attempt, crash))
            crash = None
        self.coordinator.tick(0.1)
        self.news = [self.coordinator.reply_to(agent) for agent in self.agents]
        self.attempt = self.news[0].attempt
        places = [(a, n.assignment) for a, n in zip(self.agents, self.news, strict=True)]
        self.ranks = [Join(self.attempt, p.rank, a.host, 0, a.node, kept) for a, p in places if p]
        for join in self.ranks:
            self.coordinator.handle(join)
        if self.ranks and step is not None:
            self.beat(0, events=[started(step)])
        return [each.assignment for each in self.news]

    def crash(self, *ranks):
        for rank in ranks:
            super().crash(rank)
        for join in self.ranks:
            self.beat(join.rank)
        self.coordinator.tick(0.1)

    def lose_node(self, node):
        for agent in [each for each in self.agents if each.node == node]:
            self.agents.remove(agent)
            self.coordinator.disconnected(agent, is_silent=True)
        self.coordinator.tick(0.1)
        self.crash()


def test_a_lost_rank_is_replaced_on_the_same_workers_once_all_are_idle():
    launch = OnAgents("aab")
    launch.crash(0)
    launch.coordinator.tick(0.1)
    assert launch.coordinator.reply_to(launch.agents[0]).assignment is None
    places = launch.go_on(step=7, crash="last words")
    assert places == [Assignment(0, 3, 0, 2), Assignment(1, 3, 1, 2), Assignment(2, 3, 0, 1)]
    assert (launch.attempt, launch.state) == (2, State.TRAINING)
    assert launch.notices[0] == "last words"
    assert launch.notices[1].startswith("rank 0 on host a was lost; resuming at step 7 with 3")


def test_the_last_crash_is_part_of_the_error():
    launch = OnAgents("aa", max_failures=0)
    launch.crash(1)
    launch.go_on(crash="last words")
    with pytest.raises(TrainingError, match=r"more than --max-failures 0.\n.*\nlast words"):
        launch.coordinator.outcome()


def test_a_rank_that_dies_before_it_joins_is_a_failure():
    launch = OnAgents("aa", max_failures=1)
    launch.crash(1)
    for agent in launch.agents * 2:
        launch.coordinator.handle(Idle(agent, launch.attempt))
    launch.coordinator.tick(0.1)
    launch.coordinator.handle(Idle(launch.agents[1], launch.attempt + 1))
    assert "rank 1 on host a was lost: 2 failures" in str(launch.coordinator.error)


def test_an_elastic_run_goes_on_without_a_lost_node_while_ray_is_held_back():
    launch = OnAgents("abb", least_workers=2)
    launch.lose_node("a")
    assert launch.go_on(step=7) == [Assignment(0, 2, 0, 2), Assignment(1, 2, 1, 2)]
    assert launch.coordinator.handle(WorkersFailed(launch.group, [0])).verdict is None
    assert (launch.state, launch.coordinator.lost_nodes()) == (State.TRAINING, {"a"})
    launch.coordinator.grow({"a"})
    launch.beat(0, report=RunOutcome(StopReason.PREEMPTED, {}))
    reply = launch.coordinator.handle(WorkersFailed(launch.group, [0]))
    assert (reply.verdict, reply.vanished) == (RETRY, [])


@pytest.mark.parametrize("least", [None, 2])
def test_too_few_workers_are_left_to_ray_and_count_as_one_failure(least):
    launch = OnAgents("abb", least_workers=least, max_failures=1)
    launch.lose_node("b")
    launch.go_on()
    assert (launch.state, launch.news[0].verdict) == (State.WAITING, RETRY)
    launch.coordinator.disconnected(launch.agents[0])  # which leaves in order
    reply = launch.coordinator.handle(WorkersFailed(launch.group, [0, 1, 2]))
    assert (reply.verdict, [agent.worker for agent in reply.vanished]) == (RETRY, [1, 2])


def test_an_agent_that_never_gets_idle_is_given_up():
    launch = OnAgents("ab", least_workers=1)
    launch.crash(1)
    launch.agents.pop()
    assert launch.go_on() == [None]
    launch.coordinator.tick(31)
    assert launch.coordinator.reply_to(launch.agents[0]).assignment == Assignment(0, 1, 0, 1)


@pytest.mark.parametrize("least", [1, None])
def test_a_node_whose_gpu_fails_in_mid_run_is_left_out_if_enough_are_left(least):
    launch = OnAgents("ab", least_workers=least)
    launch.crash(0)
    launch.go_on(step=None)
    launch.beat(0, report=Failure.of(GpuFailure("no kernel runs")))
    if least:
        assert launch.go_on(step=7) == [None, Assignment(0, 1, 0, 1)]
        assert launch.notices[0] == "Host a is left out, since no kernel runs"
    else:
        assert isinstance(launch.coordinator.error, InputError)


def test_an_error_beside_kept_processes_counts_only_if_new_ones_meet_it_too():
    launch = OnAgents("aa", max_failures=1)
    launch.crash(1)
    for kept, state in ((True, State.STARTING), (False, State.FAILED)):
        launch.go_on(step=None, kept=kept)
        launch.beat(0, report=Bug("only once"))
        assert launch.state is state
