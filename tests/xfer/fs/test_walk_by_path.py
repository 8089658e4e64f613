import os

from tests.support import write
from xfer.fs import walk_by_path


def test_a_tree_deeper_than_any_path_is_removed_and_its_symlinks_are_not_followed(tmp_path):
    outside = write(tmp_path / "outside/file")
    write(tmp_path / "top/beside/file")
    fd = os.open(tmp_path / "top", os.O_RDONLY)
    for _ in range(2500):
        os.mkdir("d", dir_fd=fd)
        os.symlink(outside.parent, "link", dir_fd=fd)
        parent, fd = fd, os.open("d", os.O_RDONLY, dir_fd=fd)
        os.close(parent)
    os.close(fd)
    walk_by_path.remove(tmp_path / "top")
    assert os.listdir(tmp_path) == ["outside"] and outside.exists()
