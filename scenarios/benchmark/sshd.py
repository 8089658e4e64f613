"""An sshd of the benchmark's own on loopback, with keys made for the occasion."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from scenarios.nodes import Argument, free_port


class Sshd:
    def __init__(self, directory: Path) -> None:
        sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        if not (sshd and shutil.which("ssh") and shutil.which("rsync")):
            sys.exit("The benchmark needs rsync, ssh and sshd. Install them.")
        directory.mkdir()
        for name in ("host", "user"):
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(directory / name)]
            subprocess.run(keygen, check=True)
        self.port = port = free_port()
        known = f"[127.0.0.1]:{port} {(directory / 'host.pub').read_text()}"
        (directory / "known_hosts").write_text(known)
        settings = [
            f"ListenAddress=127.0.0.1:{port}",
            f"HostKey={directory}/host",
            f"AuthorizedKeysFile={directory}/user.pub",
            "PasswordAuthentication=no",
            "StrictModes=no",
            "PidFile=none",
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
        self.rsh = shlex.join(client)  # Without the port.
        client.append(f"-p{port}")
        self._ssh = shlex.join(client)
        for _ in range(50):
            if not subprocess.run([*client, "127.0.0.1", "true"], capture_output=True).returncode:
                return
            time.sleep(0.1)
        self.__exit__()
        sys.exit("The benchmark's sshd does not let us in.")

    def rsync(self, source: Path, into: Path) -> list[Argument]:
        return ["rsync", "-a", "-e", self._ssh, source, f"127.0.0.1:{into}/"]

    def __enter__(self) -> "Sshd":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()
