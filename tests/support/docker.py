"""A Docker daemon of the tests' own, from Debian's packages, unpacked and not installed."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.waiting import eventually


@contextlib.contextmanager
def daemon():
    """Yield the variables that reach it. It has a network namespace of its own."""
    with tempfile.TemporaryDirectory(prefix="docker-") as top:
        later = "$(apt-cache pkgnames docker- | grep -xE 'docker-(cli|buildx)')"  # since Debian 13
        packages = f"docker.io containerd runc {later}"
        unpack = f'apt-get -qq download {packages} && for f in *.deb; do dpkg -x "$f" .; done'
        subprocess.run(["sh", "-c", unpack], cwd=top, check=True)
        variables = {
            "PATH": f"{top}/usr/bin:{top}/usr/sbin:{os.environ['PATH']}",
            "DOCKER_HOST": f"unix://{top}/socket",
            "DOCKER_CONFIG": f"{top}/usr/libexec/docker",
        }
        places = [f"--{key}={top}/{key}" for key in ("data-root", "exec-root", "pidfile")]
        options = ["--bridge=none", "--iptables=false", "--storage-driver=vfs"]
        command = ["unshare", "--net", "--mount", "dockerd", "-H", variables["DOCKER_HOST"]]
        env = os.environ | variables
        with subprocess.Popen([*command, *places, *options], env=env) as process:
            try:
                eventually(Path(top, "socket").exists, 60)
                yield variables
            finally:
                process.terminate()
