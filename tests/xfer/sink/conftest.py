import pytest

from xfer.sink.inbox import Inbox


@pytest.fixture
def inbox(tmp_path):
    inbox = Inbox(tmp_path / "inbox", "archive")
    inbox.create()
    return inbox
