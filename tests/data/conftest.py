import pytest

from ray_ddp.utils.logs import notes_sent_to


@pytest.fixture
def notes():
    with notes_sent_to((lines := []).append):
        yield lines
