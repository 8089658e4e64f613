import pytest

from tests.xfer.origin.harness import Harness


@pytest.fixture
def summit(tmp_path):
    return Harness(tmp_path)
