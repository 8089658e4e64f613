"""Install xfer as users do, each way in a clean environment outside the checkout, and use it.

The wheel is built from the working tree. The git URL gives the last commit.
"""

import os
import re
import subprocess
import sys
import tempfile
import urllib.request
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scenarios.network import wait_until
from scenarios.nodes import describe

CHECKOUT = Path(__file__).resolve().parents[1]
_ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "XFER_"))}


def run(directory: Path, *command: str | Path) -> str:
    done = subprocess.run(
        command, cwd=directory, env=_ENVIRONMENT, text=True, capture_output=True, timeout=600
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def install(root: Path, what: str | Path) -> Path:
    venv.create(root / "env", symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", root / "env/bin/python")
    run(root, *pip, "install", "--no-compile", what)
    return root / "env/bin/xfer"


def use(root: Path, xfer: Path) -> None:
    (root / "night").mkdir()
    (root / "night/a.fits").write_bytes(os.urandom(10_000_000))
    run(root, xfer, "--home", "archive", "init", "archive")
    (root / "archive/xfer.toml").write_text('name = "archive"\nweb = "127.0.0.1:0"\n')
    if f'ExecStart="{xfer}"' not in run(root, xfer, "--home", "archive", "systemd"):
        sys.exit("The systemd unit names another xfer.")
    command = [str(xfer), "--home", "archive", "recv", "in", "--listen", "127.0.0.1:0"]
    said = root / "said"
    with (
        said.open("w") as output,
        subprocess.Popen(command, cwd=root, env=_ENVIRONMENT, stdout=output, stderr=output) as node,
    ):
        try:
            wait_until(lambda: "xfer://" in said.read_text() or node.poll() is not None)
            if not (found := re.search(r"(?s)the page is on .*(xfer://\S+)", said.read_text())):
                sys.exit(f"The node did not start with its page:\n{said.read_text()}")
            run(root, xfer, "--home", "summit", "send", "night", "--to", found[1])
            if describe(root / "in/night") != describe(root / "night"):
                sys.exit("What arrived differs from what was sent.")
            read_page(run(root, xfer, "--home", "archive", "status").split()[-1])
        finally:
            node.terminate()


def read_page(url: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    files = (CHECKOUT / "xfer/observe/web/static").iterdir()
    expected = {"": b"<title>", "metrics": b"xfer_node_", "api/trace?q=a.fits": b"night/a.fits"}
    for path, part in (expected | {file.name: b"\n" for file in files}).items():
        with opener.open(url + path, timeout=120) as response:
            if part not in response.read():
                sys.exit(f"{url}{path} lacks {part!r}.")


def check(way: str) -> str:
    with tempfile.TemporaryDirectory(prefix="xfer-install-") as scratch:
        root = Path(scratch).resolve()
        if way == "wheel":
            run(root, sys.executable, "-m", "pip", "wheel", "--no-deps", CHECKOUT)
        what = next(root.glob("*.whl")) if way == "wheel" else f"git+{CHECKOUT.as_uri()}"
        use(root, install(root, what))
    return f"From the {way}, xfer ran a transfer and served its page."


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        print("\n".join(pool.map(check, ["wheel", "git URL"])))
