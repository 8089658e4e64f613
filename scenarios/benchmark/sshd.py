"""A private sshd for benchmarks and tests, with throwaway keys."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from scenarios.benchmark.common import find_program
from scenarios.nodes import Argument, free_port


class Sshd:
    def __init__(self, directory: Path, host: str = "127.0.0.1") -> None:
        if not (sshd := find_program("sshd")):
            sys.exit("sshd is not installed.")
        self._host = host
        directory.mkdir()
        for name in ("host", "user"):
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(directory / name)]
            subprocess.run(keygen, check=True)
        self.port = port = free_port()
        known = f"[{host}]:{port} {(directory / 'host.pub').read_text()}"
        (directory / "known_hosts").write_text(known)
        settings = [
            f"ListenAddress={host}:{port}",
            f"HostKey={directory}/host",
            f"AuthorizedKeysFile={directory}/user.pub",
            "PasswordAuthentication=no",
            "StrictModes=no",
            "PidFile=none",
            "Subsystem=sftp internal-sftp",
            "MaxStartups=100",  # rclone opens many connections at once.
            "DisableForwarding=yes",
            # An empty home, so that the user's shell start-up files cost rsync nothing.
            f"SetEnv=HOME={directory}",
        ]
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        options = [f"-o{setting}" for setting in settings]
        self._process = subprocess.Popen([sshd, "-D", "-f/dev/null", *options])
        client = ["ssh", "-F/dev/null", f"-i{directory}/user", "-oBatchMode=yes"]
        client += ["-caes128-gcm@openssh.com", f"-oUserKnownHostsFile={directory}/known_hosts"]
        self.rsh = shlex.join(client)  # The ssh command without the port.
        client.append(f"-p{port}")
        self.ssh = shlex.join(client)
        for _ in range(50):
            if not subprocess.run([*client, host, "true"], capture_output=True).returncode:
                return
            time.sleep(0.1)
        self.__exit__()
        sys.exit("The benchmark's sshd does not let us in.")

    def rsync(self, source: Path, into: Path) -> list[Argument]:
        return ["rsync", "-a", "-e", self.ssh, source, f"{self._host}:{into}/"]

    def __enter__(self) -> "Sshd":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()
