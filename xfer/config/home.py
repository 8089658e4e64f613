"""A node's home directory: its key, its name, the peers it remembers, and its lock."""

import fcntl
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from bus import keys
from bus.errors import BusError
from bus.link.address import Address
from bus.names import is_node
from xfer.base.errors import UsageError, XferError, cause, show
from xfer.config import config_file
from xfer.config.model import Config, Peer, Watch, check_name
from xfer.fs import durable

T = TypeVar("T")

# Whoever can write the configuration, a peer's file or an invitation can admit a node. So these
# modes give write permission only to the owner, whatever the umask.
_FILE_MODE, _DIRECTORY_MODE = 0o644, 0o755
_KEY, _NEXT_KEY, _WATCHED = "secret.key", "next.key", "watched.json"


class _Remembered(msgspec.Struct, omit_defaults=True):
    """The stored form of a peer that an invitation introduced, in `peers/NAME.json`."""

    key: str
    address: str = ""  # Set if this node has sent to the peer.
    admitted: bool = False  # The peer joined with an invitation from this node.


class Home:
    """Owns a node's directory: its key, configuration, remembered peers and lock.

    Opening a home for the first time creates it, with a new key and a name.
    """

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = Path(os.path.realpath(path))
        self.log = self.path / "log"
        self.index = self.path / "index"
        self._config = self.path / "xfer.toml"
        self.warning = ""  # Something that the operator should be told about this home.
        try:
            durable.make_directories(self.path, 0o700)
            self.key = self._load_key(self.path / _KEY)
            # Find out early whether the file system has locks. A shared lock on the key file blocks
            # nobody, so it serves as the test.
            with durable.opened(self.path / _KEY, os.O_RDONLY) as fd:
                lock_in_home(self.path, fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if not self._config.exists():
                # The host's name is not unique: a host can have many homes, and many hosts are
                # called localhost. So part of the key is added.
                unique = f"{host_name()}-{keys.to_text(self.key.public)[:4]}"
                with suppress(FileExistsError):
                    self._write_name(name or unique, replace=False)
            self.config = self.read_config()
            self.name = self.config.name
        except OSError as error:
            problem = f"cannot use {show(path)} as a home: {cause(error)}"
            raise XferError(f"{problem}. Choose another with --home.") from None

    def rename(self, name: str) -> None:
        """Give the node another name, if it has no other settings and no peers yet."""
        if self.config != Config(self.name, text=self.config.text) or self.peers(self.config):
            raise XferError(
                f"{show(self.path)} is already the node {self.name}, and its peers use that name. "
                "For a new node, choose another --home."
            )
        if not self.try_lock():
            raise self.in_use()
        self._write_name(name, replace=True)
        self.name = name

    def read_config(self, text: str = "") -> Config:
        """Read `xfer.toml`, or `text` in its place.

        If a watch's `dir` is a symlink that has been repointed, the result also has a watch on the
        former target, with `is_former` set.
        """
        config = config_file.load(self._config, self.key.public, text)
        known = self._read_watched() if config.watches else []
        current = {watch.dir for watch in config.watches}
        former = [
            msgspec.structs.replace(watch, dir=directory, is_former=True)
            for watch in config.watches
            for written, directory in known
            if written == watch.written_dir and directory not in current
        ]
        return msgspec.structs.replace(config, watches=(*config.watches, *former))

    def remember_watched(self, watches: Iterable[Watch]) -> None:
        """Store the directory that each watch's symlink resolves to.

        If a symlink is repointed while no node runs, the next node can then finish the files in the
        former directory.
        """
        linked = sorted({(w.written_dir, w.dir) for w in watches if w.written_dir != w.dir})
        if linked != self._read_watched():
            write_json(self.path / _WATCHED, linked)

    def _read_watched(self) -> list[tuple[bytes, bytes]]:
        file = self.path / _WATCHED
        return read_json(file, list[tuple[bytes, bytes]]) if file.exists() else []

    def try_lock(self) -> bool:
        """Take the home's lock until this process exits or unlocks it. False if another has it."""
        fd = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        with ExitStack() as unless_locked:
            unless_locked.callback(os.close, fd)
            if not lock_in_home(self.path, fd, fcntl.LOCK_EX | fcntl.LOCK_NB):
                return False
            unless_locked.pop_all()
        self._lock = fd
        return True

    def unlock(self) -> None:
        os.close(self._lock)

    def in_use(self) -> XferError:
        advice = "Wait for it to end, or choose another --home."
        return XferError(f"another xfer is running in {show(self.path)}. {advice}")

    def peers(self, configured: Config) -> dict[str, Peer]:
        """Return the remembered and the configured peers. A configured one wins a clash."""
        peers = {}
        for file in (file for file in (self.path / "peers").glob("*.json") if is_node(file.stem)):
            saved = read_json(file, _Remembered)
            try:
                key = keys.from_text(saved.key)
                address = Address.parse(saved.address) if saved.address else None
                keys.curve_public(key)
            except BusError as error:
                raise _damaged(file, error) from None
            peers[file.stem] = Peer(key, address, is_configured=False, is_admitted=saved.admitted)
        return peers | configured.peers

    def known_keys(self) -> dict[str, list[str]]:
        known = self.peers(self.config) | {self.name: Peer(self.key.public)}
        return {name: list(map(keys.to_text, peer.keys)) for name, peer in known.items()}

    def next_key(self) -> keys.SecretKey:
        """Return the key that `rotate_key` will switch to, creating it if there is none yet."""
        return self._load_key(self.path / _NEXT_KEY)

    def rotate_key(self, to_a_new_one: bool) -> None:
        """Switch to the next key or, with `to_a_new_one`, to a key that is made now.

        A new key is needed after a theft, because the thief may have taken the next key too.
        """
        if not (to_a_new_one or (self.path / _NEXT_KEY).exists()):
            raise UsageError("there is no next key. Make one with `xfer key --next`.")
        if not self.try_lock():
            raise XferError("the node is running. Stop it first, and start it again afterwards.")
        if to_a_new_one:
            (self.path / _NEXT_KEY).unlink(missing_ok=True)
        self.key = self.next_key()
        durable.replace(self.path / _NEXT_KEY, self.path / _KEY)

    def peer_file(self, name: str) -> Path:
        return self.path / "peers" / f"{name}.json"

    def remember(self, name: str, peer: Peer) -> None:
        saved = _Remembered(keys.to_text(peer.key), str(peer.address or ""), peer.is_admitted)
        write_json(self.peer_file(name), saved)

    def forget(self, names: Iterable[str]) -> None:
        for file in filter(Path.exists, map(self.peer_file, names)):
            file.unlink()
            durable.sync_path(file.parent)

    def _load_key(self, file: Path) -> keys.SecretKey:
        if not file.exists():
            seed = keys.to_text(os.urandom(keys.KEY_BYTES))
            with suppress(FileExistsError):
                durable.write_file(file, f"{seed}\n".encode(), 0o600, replace=False)
        self._close_to_others(file)
        try:
            return keys.SecretKey(keys.from_text(file.read_text("utf-8-sig").strip()))
        except (BusError, ValueError):
            raise XferError(f"{show(file)} is damaged. Restore it from a backup.") from None

    def _close_to_others(self, key_file: Path) -> None:
        """Make the key file private again, since a copy or a restore may have lost its mode."""
        if not key_file.stat().st_mode & 0o077:
            return
        with suppress(OSError):
            os.chmod(key_file, 0o600)
        # Other users cannot enter the home, so no warning is due.
        if not self.path.stat().st_mode & 0o011:
            return
        # The chmod fails on a file system that keeps no modes, or that is read-only.
        if key_file.stat().st_mode & 0o077:
            advice = "Give it mode 600, or its home mode 700."
            self.warning = f"other users can read {show(key_file)}. {advice}"
            return
        advice = "If one may have read it, delete it and give this node's peers the new key."
        self.warning = f"{show(key_file)} was open to other users, and now has mode 600. {advice}"

    def _write_name(self, name: str, replace: bool) -> None:
        text = f'name = "{check_name(name)}"\n'
        durable.write_file(self._config, text.encode(), _FILE_MODE, replace=replace)


def lock_in_home(home: Path, fd: int, operation: int) -> bool:
    """Take an flock on a file in the home. Return False if another process holds it.

    Lock a file and never a directory, because NFS grants LOCK_EX only on a descriptor that is open
    for writing.
    """
    try:
        fcntl.flock(fd, operation)
    except BlockingIOError:
        return False
    except OSError as error:
        raise XferError(
            f"cannot use {show(home)} as a home: its file system gives no locks ({cause(error)}), "
            "so two nodes could run there at once. Choose one on a local disk with --home."
        ) from None
    return True


def host_name() -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "", os.uname().nodename.partition(".")[0])[:58]
    return name if is_node(name) else "node"


def read_json(file: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=kind)
    except (ValueError, msgspec.DecodeError) as error:
        raise _damaged(file, error) from None


def _damaged(file: Path, error: Exception) -> XferError:
    return XferError(f"{show(file)} is damaged ({error}). Correct or delete it.")


def write_json(file: Path, value: object) -> None:
    durable.make_directories(file.parent, _DIRECTORY_MODE)
    durable.write_file(file, msgspec.json.encode(value) + b"\n", _FILE_MODE)
