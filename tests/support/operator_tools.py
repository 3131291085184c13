"""Ansible, OpenTofu, sops, actionlint, Node and otel-tui, as their makers released them."""

import functools
import os
import subprocess

from tests.support.command import CHECKOUT


@functools.cache
def _directory():
    return subprocess.check_output([CHECKOUT / "scripts/operator-tools"], text=True).strip()


def program(name):
    return f"{_directory()}/{name}"


def environment(home, *, first=False):
    """Variables with which the tools are found, keep their files in `home`, and call nobody."""
    return {
        "PATH": ":".join([os.environ["PATH"], _directory()][:: -1 if first else 1]),
        "ANSIBLE_HOME": str(home / ".ansible"),
        "CHECKPOINT_DISABLE": "1",
        "SOPS_DISABLE_VERSION_CHECK": "1",
        "LC_ALL": "C.UTF-8",
    }
