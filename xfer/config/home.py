"""A node's home directory: its key, its name, the peers it remembers, and its lock."""

import fcntl
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from bus import keys
from bus.errors import BusError
from bus.link.address import Address
from bus.names import is_node
from xfer.base.errors import UsageError, XferError, cause, show
from xfer.config import config_file, model
from xfer.config.model import Config, Peer, Watch
from xfer.fs import durable

T = TypeVar("T")

# Whoever can write the configuration, a peer or an invitation can admit a node. No umask allows it.
_FILE_MODE, _DIRECTORY_MODE = 0o644, 0o755
_KEY, _NEXT_KEY, _WATCHED = "secret.key", "next.key", "watched.json"


class _Remembered(msgspec.Struct, omit_defaults=True):
    key: str
    address: str = ""  # Known if we have sent to it.
    admitted: bool = False  # It came by our invitation.


class Home:
    """Opening a home makes it, with a key and a name, if this is its first use."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = Path(os.path.realpath(path))
        self.log = self.path / "log"
        self.index = self.path / "index"
        self._config = self.path / "xfer.toml"
        self.warning = ""  # For the operator.
        try:
            durable.make_directories(self.path, 0o700)
            self.key = self._load_key(self.path / _KEY)
            # Refuse a file system without locks now. A lock on the key is in nobody's way.
            with durable.opened(self.path / _KEY, os.O_RDONLY) as fd:
                lock_in_home(self.path, fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if not self._config.exists():
                # A host can have many homes, and many hosts are called localhost.
                unique = f"{host_name()}-{keys.to_text(self.key.public)[:4]}"
                with suppress(FileExistsError):
                    self._write_name(name or unique, replace=False)
            self.config = self.read_config()
            self.name = self.config.name
        except OSError as error:
            raise XferError(
                f"cannot use {show(path)} as a home: {cause(error)}. Choose another with --home."
            ) from None

    def rename(self, name: str) -> None:
        if self.config != Config(self.name, text=self.config.text) or self.peers(self.config):
            raise XferError(
                f"{show(self.path)} is already the node {self.name}, and its peers know it so. "
                "For a new node, choose another --home."
            )
        if not self.try_lock():
            raise self.in_use()
        self._write_name(name, replace=True)
        self.name = name

    def read_config(self, text: str = "") -> Config:
        """From `xfer.toml`, or a text that it had. It includes the watches' former directories."""
        config = config_file.load(self._config, self.key.public, text)
        if not (config.watches and (self.path / _WATCHED).exists()):
            return config
        known, current = self._read_watched(), {watch.dir for watch in config.watches}
        former = [
            msgspec.structs.replace(watch, dir=directory, is_former=True)
            for watch in config.watches
            for written, directory in known
            if written == watch.written_dir and directory not in current
        ]
        return msgspec.structs.replace(config, watches=(*config.watches, *former))

    def remember_watched(self, watches: Iterable[Watch]) -> None:
        """So that a directory is finished even if its symlink is repointed while no node runs."""
        linked = sorted({(w.written_dir, w.dir) for w in watches if w.written_dir != w.dir})
        if linked != (self._read_watched() if (self.path / _WATCHED).exists() else []):
            write_json(self.path / _WATCHED, linked)

    def _read_watched(self) -> list[tuple[bytes, bytes]]:
        return read_json(self.path / _WATCHED, list[tuple[bytes, bytes]])

    def try_lock(self) -> bool:
        """Become the one process that runs this home, until it exits or unlocks it."""
        fd = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        is_locked = False
        try:
            is_locked = lock_in_home(self.path, fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            if not is_locked:
                os.close(fd)
        if is_locked:
            self._lock = fd
        return is_locked

    def unlock(self) -> None:
        os.close(self._lock)

    def in_use(self) -> XferError:
        return XferError(
            f"another xfer is running in {show(self.path)}. "
            "Wait for it to end, or choose another --home."
        )

    def peers(self, configured: Config) -> dict[str, Peer]:
        """The remembered and the configured. The configuration has the last word."""
        peers = {}
        for file in (file for file in (self.path / "peers").glob("*.json") if is_node(file.stem)):
            saved = read_json(file, _Remembered)
            try:
                key, address = (
                    keys.from_text(saved.key),
                    saved.address and Address.parse(saved.address),
                )
                keys.curve_public(key)
            except BusError as error:
                raise XferError(
                    f"{show(file)} is damaged ({error}). Correct or delete it."
                ) from None
            peers[file.stem] = Peer(
                key, address or None, is_configured=False, is_admitted=saved.admitted
            )
        return peers | configured.peers

    def known_keys(self) -> dict[str, list[str]]:
        known = self.peers(self.config) | {self.name: Peer(self.key.public)}
        return {name: list(map(keys.to_text, peer.keys)) for name, peer in known.items()}

    def next_key(self) -> keys.SecretKey:
        """The one that `rotate_key` will put in force. It is made if there is none yet."""
        return self._load_key(self.path / _NEXT_KEY)

    def rotate_key(self, to_a_new_one: bool) -> None:
        """Whoever stole the key may have taken an earlier next key with it."""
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
        """A copy or a restore may have lost the key's mode."""
        if not key_file.stat().st_mode & 0o077:
            return
        with suppress(OSError):
            os.chmod(key_file, 0o600)
        if not self.path.stat().st_mode & 0o011:  # Nobody else could reach it.
            return
        if key_file.stat().st_mode & 0o077:
            self.warning = (  # Some file systems keep no modes, and some are read-only.
                f"other users can read {show(key_file)}. Give it mode 600, or its home mode 700."
            )
            return
        self.warning = (
            f"{show(key_file)} was open to other users, and now has mode 600. "
            "If one may have read it, delete it and give this node's peers the new key."
        )

    def _write_name(self, name: str, replace: bool) -> None:
        text = f'name = "{model.check_name(name)}"\n'
        durable.write_file(self._config, text.encode(), _FILE_MODE, replace=replace)


def lock_in_home(home: Path, fd: int, operation: int) -> bool:
    """Take flock on a file of the home. Return False if another process holds it.

    For LOCK_EX, NFS needs a descriptor that is open for writing, so no directory can be locked.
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
        raise XferError(f"{show(file)} is damaged ({error}). Correct or delete it.") from None


def write_json(file: Path, value: object) -> None:
    durable.make_directories(file.parent, _DIRECTORY_MODE)
    durable.write_file(file, msgspec.json.encode(value) + b"\n", _FILE_MODE)
