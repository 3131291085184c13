"""`demo/boxed` runs a container image that has no Python, from a registry that wants a password."""

import subprocess
from pathlib import Path

from tests.support import oci
from tests.support.oci import directory, entry, symlink

BUSYBOX = Path("/bin/busybox")  # of busybox-static
UID = GID = 1234
PAGE = b'{"served_by": "busybox"}\n'
# GET /cgi-bin/self. httpd hands on its own user and environment, but not its directory.
_SELF = b"""#!/bin/sh
printf 'Content-Type: application/json\\r\\n\\r\\n'
printf '{"uid": %s, "gid": %s, "home": "%s", "greeting": "%s", "token": "%s"}' \\
    "$(id -u)" "$(id -g)" "$HOME" "$GREETING" "$API_TOKEN"
"""


def layers():
    applets = subprocess.check_output([BUSYBOX, "--list"], text=True).split()
    users = f"root:x:0:0::/root:/bin/sh\napp:x:{UID}:{GID}::/home/app:/bin/sh\n"
    base = oci.tar_of(
        entry("bin/busybox", BUSYBOX.read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in applets if name != "busybox"),
        entry("etc/passwd", users.encode()),
        entry("etc/group", f"root:x:0:\napp:x:{GID}:\n".encode()),
        directory("home/app", uid=UID, gid=GID),
        directory("tmp", mode=0o1777),
        entry("srv/www/removed.txt", b"a whiteout hides this\n"),
    )
    site = oci.tar_of(
        entry("srv/www/.wh.removed.txt"),
        entry("srv/www/index.html", PAGE),
        entry("srv/www/cgi-bin/self", _SELF, mode=0o755),
    )
    return base, site


def archive():
    """httpd serves its working directory, so a page proves WORKDIR."""
    settings = {"User": "app", "Env": ["PATH=/bin", "GREETING=from the image"]}
    settings |= {"WorkingDir": "/srv/www", "Entrypoint": ["/bin/busybox"]}
    return oci.archive_of(*layers(), **settings, Cmd=["httpd", "-f", "-p", "8080"])


def declare(lab, fleet, stack):
    registry = stack.enter_context(oci.registry())
    (lab.directory / "secrets/registry").write_text(oci.PASSWORD)
    fleet["images"]["boxed"] = {
        "oci": registry.push("agents/boxed:1", archive()),
        "registry": {"username": oci.USER, "password": {"file": "secrets/registry"}},
    }
    fleet["tenants"]["demo"]["agents"]["boxed"] = {
        "image": "boxed",
        "suspend": "manual",
        "memory": "128MiB",
        "secrets": {"API_TOKEN": {"file": "secrets/token"}},
    }
