"""The state machine alone: no sockets, threads or real time."""

import pytest

from ray_ddp import Diverged, InputError, RunStopped, StorageError, TrainingError
from ray_ddp.events import Notice, Placement, Printed, RunOutcome, RunStarted, StopReason
from ray_ddp.launch.control.coordinator import Coordinator, Policy, State
from ray_ddp.launch.control.messages import (
    Bug,
    Failure,
    Heartbeat,
    Join,
    LostContact,
    Post,
    Verdict,
    WorkersEnding,
    WorkersFailed,
    WorkersStarted,
)
from ray_ddp.launch.control.rescue import FALLBACK

RETRY = Verdict(retry=True)
LOST = "rank 1 on host h1 was lost; resuming at step"


def started(step=0):
    counts = dict.fromkeys(RunStarted.__annotations__, 1)
    texts = dict.fromkeys(("folder", "checkpoint", "recipe", "precision", "sync"), "x")
    return RunStarted(**counts | texts | {"step": step, "ranks": [Placement("h", "cpu", 1)]})


class Launch:
    def __init__(self, max_failures=3, **policy):
        self.events = []
        self.coordinator = Coordinator(self.events.append, Policy(10, max_failures, **policy))

    def start(self, size=2, step=0):
        self.attempt = self.coordinator.handle(WorkersStarted(size)).attempt
        self.ranks = [Join(self.attempt, rank, f"h{rank}", rank) for rank in range(size)]
        for join in self.ranks:
            self.coordinator.handle(join)
        if step is not None:
            self.beat(0, events=[started(step)])
        return self

    def beat(self, rank, **fields):
        return self.coordinator.handle(Heartbeat(self.attempt, rank, **fields))

    def crash(self, rank):
        self.coordinator.disconnected(self.ranks[rank])
        self.coordinator.tick(0.1)

    @property
    def state(self):
        return self.coordinator.state

    @property
    def notices(self):
        return [event.text for event in self.events if isinstance(event, Notice)]


def test_a_run_ends_with_rank_0s_outcome():
    launch = Launch().start(step=None)
    assert launch.state is State.STARTING
    launch.beat(0, events=[started()])
    assert launch.state is State.TRAINING
    assert launch.beat(1, report=RunOutcome(None, {"steps": 5})).verdict is None
    assert launch.beat(0, report=RunOutcome(None, {"steps": 5})).verdict == Verdict()
    assert launch.coordinator.outcome() == RunOutcome(None, {"steps": 5})
    assert launch.coordinator.handle(WorkersStarted(2)).verdict == Verdict()


def test_crashes_are_retried_up_to_the_limit():
    launch = Launch(max_failures=1).start()
    launch.crash(1)
    assert launch.beat(0).verdict == RETRY
    launch.start(step=7)
    assert launch.notices == [f"{LOST} 7 with 2 workers, {FALLBACK}"]
    launch.crash(0)
    launch.beat(1)
    launch.coordinator.tick(0.1)
    with pytest.raises(TrainingError, match="2 failures, more than --max-failures 1"):
        launch.coordinator.outcome()


def rescuing(size, lost):
    launch = Launch().start(size)
    for rank in range(size):
        launch.beat(rank, can_rescue=True)
    launch.crash(lost)
    return launch


def offer(launch, rank, step, **more):
    return launch.beat(rank, can_rescue=True, offer=step, report=LostContact(""), **more)


def test_a_restart_waits_for_the_rescue_which_rank_0_makes_if_it_can():
    launch = rescuing(3, lost=1)
    assert launch.coordinator.handle(WorkersEnding(launch.attempt)).verdict is None
    assert offer(launch, 2, 8).rescuer is None
    assert offer(launch, 0, 7).rescuer == 0
    assert offer(launch, 0, 7, saved=True).verdict == RETRY
    launch.start(step=7)
    assert launch.notices == [f"{LOST} 7 with 2 workers"]


def test_a_rescuer_that_dies_or_fails_is_replaced_until_none_is_left():
    launch = rescuing(4, lost=1)
    assert [offer(launch, rank, 7 + rank // 3).rescuer for rank in (3, 2, 0)] == [None, None, 0]
    launch.crash(0)
    assert offer(launch, 2, 7).rescuer == 3
    assert offer(launch, 3, 8, saved=False).rescuer == 2
    assert offer(launch, 2, 7, saved=False).verdict == RETRY
    launch.start(step=5)
    assert launch.notices == [f"{LOST} 5 with 2 workers, {FALLBACK}"]


def test_a_rank_0_that_makes_no_offer_is_not_awaited_for_ever():
    launch = rescuing(3, lost=1)
    for _ in range(11):
        assert offer(launch, 2, 7).rescuer is None
        launch.beat(0, can_rescue=True)
        launch.coordinator.tick(0.99)
    assert launch.beat(0, can_rescue=True).rescuer == 2


def test_one_loss_counts_once_whoever_else_sees_it():
    launch = Launch(max_failures=1).start()
    launch.crash(1)
    launch.crash(0)
    assert launch.coordinator.handle(WorkersFailed(launch.attempt, [0, 1])).verdict == RETRY
    assert launch.coordinator.handle(WorkersEnding(launch.attempt)).verdict == RETRY


def test_a_rank_of_an_earlier_attempt_has_no_effect():
    launch = Launch().start()
    old = launch.ranks
    launch.crash(1)
    launch.start()
    shown = len(launch.events)
    for request in (
        old[0],
        Heartbeat(old[0].attempt, 0, events=[Printed("late")], report=RunOutcome(None, {})),
        Heartbeat(old[0].attempt, 0, report=Bug("late"), post=Post("name", 1, [0])),
        WorkersFailed(old[0].attempt, [0]),
        WorkersEnding(old[0].attempt),
    ):
        assert launch.coordinator.handle(request).verdict == RETRY
    launch.coordinator.disconnected(old[0])
    launch.coordinator.tick(0.1)
    assert (launch.state, len(launch.events)) == (State.TRAINING, shown)


def test_a_resize_waits_for_the_save_and_is_no_failure():
    launch = Launch(max_failures=0).start(size=1)
    assert launch.coordinator.handle(WorkersEnding(launch.attempt)).verdict is None
    assert launch.beat(0).stop is StopReason.PREEMPTED
    assert launch.beat(0, report=RunOutcome(StopReason.PREEMPTED, {})).verdict == RETRY
    launch.start(size=3, step=9)
    assert launch.notices == ["the cluster now has room for 3; resuming at step 9 with 3 workers"]


def test_a_signal_outranks_a_preemption():
    launch = Launch().start()
    launch.coordinator.preempt("a drain")
    launch.coordinator.request_stop(StopReason.SIGTERM)
    launch.coordinator.tick(0.1)
    assert (launch.state, launch.beat(1).stop) == (State.STOPPING, StopReason.SIGTERM)
    launch.beat(0, report=RunOutcome(StopReason.PREEMPTED, {}))
    assert launch.coordinator.outcome().stop is StopReason.SIGTERM


@pytest.mark.parametrize(("step", "when"), [(None, "before training began"), (0, "between saves")])
def test_a_signal_with_nobody_to_save_ends_the_launch(step, when):
    launch = Launch(max_failures=0).start(step=step)
    launch.coordinator.request_stop(StopReason.SIGINT)
    launch.crash(1)
    launch.beat(0)
    launch.coordinator.tick(0.1)
    with pytest.raises(RunStopped, match=when) as stopped:
        launch.coordinator.outcome()
    assert stopped.value.exit_code == 130


@pytest.mark.parametrize("kind", [InputError, Diverged, StorageError, TrainingError])
def test_an_error_keeps_its_class_and_is_not_retried(kind):
    launch = Launch(name_hosts=True).start()
    launch.beat(1, report=Failure.of(type("Mine", (kind,), {})("why")))
    error = launch.beat(0).verdict.failure.to_error()
    assert (type(error), type(launch.coordinator.error)) == (kind, kind)
    assert str(error).partition("\n")[0] == ("on host h1: why" if kind is InputError else "why")


def test_silence_is_measured_by_the_coordinators_own_clock():
    launch = Launch().start()
    for _ in range(10):
        launch.coordinator.tick(1)
        assert launch.beat(0).verdict is None
    launch.coordinator.tick(1)
    assert launch.beat(0).verdict == RETRY


def test_a_gather_gives_each_rank_what_it_has_asked_for_once_all_have_posted():
    launch = Launch().start(3, step=None)
    assert launch.beat(1, post=Post("name", "b", [2, 0])).gathered == {}
    assert launch.beat(2, post=Post("name", "c", None)).gathered == {}
    news = launch.coordinator.news
    assert launch.beat(0, post=Post("name", "a", [])).gathered == {"name": []}
    assert launch.coordinator.news != news
    heard = [launch.coordinator.reply_to(each).gathered for each in launch.ranks]
    assert heard == [{}, {"name": ["c", "a"]}, {"name": ["c"]}]


def test_a_restart_waits_for_a_checkpoint_under_way_also_if_no_rank_can_save():
    launch = Launch().start()
    launch.crash(1)
    for _ in range(100):
        assert launch.beat(0, is_writing=True).rescuing
        launch.coordinator.tick(1)
    assert launch.beat(0).verdict == RETRY


@pytest.mark.parametrize("has_stored", [True, False])
def test_a_sharded_checkpoint_is_finished_only_with_the_dead_ranks_file(has_stored):
    launch = Launch().start(3)
    if has_stored:
        launch.beat(2, post=Post("save", "c", []))
    launch.beat(0, is_writing=True, post=Post("save", "a", [0, 1, 2]))
    launch.crash(2)
    launch.beat(1, is_writing=True, post=Post("save", "b", []))
    assert launch.beat(0, is_writing=True).gathered == {
        "save": ["a", "b", "c"] if has_stored else None
    }
