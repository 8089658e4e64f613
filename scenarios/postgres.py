"""A throwaway PostgreSQL server, which listens only on a socket in its own directory."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from glob import glob
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psycopg


class Postgres:
    def __init__(self, directory: str) -> None:
        self._directory, self._numbers = directory, count()

    def url(self, database: str) -> str:
        return f"postgresql://xfer@/{database}?host={self._directory}"

    def execute(self, statement: str) -> None:
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self) -> str:
        """Create a database with English collation, as on most servers: "a" sorts before "B"."""
        name = f"test{next(self._numbers)}"
        locale = "LOCALE_PROVIDER icu ICU_LOCALE 'en'"
        self.execute(f"CREATE DATABASE {name} TEMPLATE template0 {locale} STRATEGY file_copy")
        return self.url(name)

    def drop(self, url: str) -> None:
        self.execute(f"DROP DATABASE {urlsplit(url).path[1:]} WITH (FORCE)")


def initdb() -> str | None:
    return shutil.which("initdb") or max(glob("/usr/lib/postgresql/*/bin/initdb"), default=None)


@contextmanager
def running(fsync: bool = False) -> Iterator[Postgres]:
    programs = Path(initdb() or "initdb").resolve().parent
    with tempfile.TemporaryDirectory(prefix="xfer-pg-") as directory:
        options: dict[str, Any] = {"cwd": directory, "stdout": subprocess.DEVNULL}
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(directory, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        settings = ["-U", "xfer", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([programs / "initdb", "-D", "data", *settings], check=True, **options)
        settings = ["-h", "", "-k", directory, "-c", f"fsync={fsync}"]
        command = [str(programs / "postgres"), "-D", "data", *settings]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as process:
            try:
                yield _once_up(Postgres(directory), process)
            finally:
                process.send_signal(signal.SIGQUIT)


def _once_up(server: Postgres, process: subprocess.Popen[Any]) -> Postgres:
    while True:
        try:
            server.execute("SELECT 1")
            return server
        except psycopg.OperationalError:
            if process.poll() is not None:
                raise
            time.sleep(0.02)
