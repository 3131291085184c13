"""`demo/boxed` runs a container image that has no Python, from a registry that wants a password."""

from tests.support import oci, releases
from tests.support.oci import entry

PAGE = b'{"served_by": "busybox"}\n'
# GET /cgi-bin/self. httpd hands on its own user and environment, but not its directory.
_SELF = b"""#!/bin/sh
printf 'Content-Type: application/json\\r\\n\\r\\n'
printf '{"uid": %s, "gid": %s, "home": "%s", "greeting": "%s", "token": "%s"}' \\
    "$(id -u)" "$(id -g)" "$HOME" "$GREETING" "$API_TOKEN"
"""


def layers():
    base = releases.busybox_layer(entry("srv/www/removed.txt", b"a whiteout hides this\n"))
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
