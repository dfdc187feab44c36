import contextlib
import math

import pytest

from ray_ddp.events import Evaluated, RunOutcome, StopReason, WarningRaised
from ray_ddp.launch.control.messages import Heartbeat, Join, Post, Reply, Verdict
from ray_ddp.launch.control.transport import Connection, ControlServer
from tests.control.test_coordinator import started
from tests.processes import wait_for

REPLY = Reply(1, StopReason.SIGTERM, {"name": [[1, "a"]]}, Verdict(retry=True))


class Recording:
    def __init__(self):
        self.requests, self.gone, self.news = [], [], 0

    def handle(self, request):
        self.requests.append(request)
        return REPLY

    def reply_to(self, listener):
        return Reply(self.news)

    def disconnected(self, joined, is_silent):
        self.gone.append(joined)


@pytest.fixture
def server():
    with contextlib.closing(ControlServer("127.0.0.1", Recording(), tick=lambda: None)) as server:
        yield server


def test_messages_arrive_as_they_were_sent_and_a_hang_up_is_told(server):
    events = [
        started(),
        Evaluated(3, 1, 2, False, {"val_loss": math.inf}),
        WarningRaised("two\nlines é \udcff", "Mine", "UserWarning", "a.py", 1),
    ]
    outcome = RunOutcome(StopReason.PREEMPTED, {"parameters": {"__type__": {"mean": 0.5}}})
    sent = [
        Join(1, 0, "h", 9),
        Heartbeat(1, 0, events=events, post=Post("a", {}, None), report=outcome),
    ]
    with contextlib.closing(Connection(server.address)) as connection:
        assert [connection.ask(request) for request in sent] == [REPLY, REPLY]
    assert server.handler.requests == sent
    assert wait_for(lambda: server.handler.gone) == sent[:1]


def test_a_rank_hears_of_a_change_without_asking(server):
    with contextlib.closing(Connection(server.address)) as connection:
        connection.ask(Join(1, 0, "h", 9))
        server.handler.news = 2
        assert connection.receive() == [Reply(2, is_news=True)]


def test_a_client_without_the_token_is_not_heard(server):
    connection = Connection(server.address._replace(token="0" * 32))
    with contextlib.closing(connection), pytest.raises(ConnectionError):
        connection.ask(Join(1, 0, "h", 9))
    assert server.handler.requests == []
