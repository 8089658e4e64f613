import pytest

from xfer.sink.stores.directory.inbox import Inbox


@pytest.fixture
def inbox(tmp_path):
    inbox = Inbox(tmp_path / "inbox", "archive")
    inbox.create()
    return inbox
