import errno
import gc
import os

import pytest

from xfer.base.actions import Work
from xfer.fs.durable import Descriptor


def test_failed_work_lets_go_of_its_files_without_the_collector(tmp_path):
    """Or a deleted stage would keep the disk full that made it fail."""
    opened, errors = [], []

    def stage():
        file = Descriptor(os.open(tmp_path, os.O_RDONLY))
        opened.append(file.fd)
        raise OSError(errno.ENOSPC, "full")

    gc.disable()
    try:
        Work("write", stage, failed=errors.append).perform()()
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(opened[0])
    finally:
        gc.enable()
    assert errors[0].errno == errno.ENOSPC
