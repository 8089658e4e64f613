import pytest

from xfer.formats import notices


@pytest.fixture
def drop(tmp_path):
    """A directory with two files."""
    directory = tmp_path / "drop"
    (directory / "sub").mkdir(parents=True)
    (directory / "a.fits").write_bytes(b"abc")
    (directory / "sub" / "b (1).fits").write_bytes(b"123456789")
    return directory


@pytest.fixture
def read(drop):
    """Write a notice there, as claimed, and read it."""

    def read(text, name="notice"):
        (drop / f"{name}_proc").write_bytes(text.encode() if isinstance(text, str) else text)
        return notices.read(bytes(drop), name.encode(), b"_proc")

    return read
