"""Every shell script of the project passes shellcheck."""

import re
import subprocess

import pytest

from fleetspec import resources
from fleetspec.engine import scripts
from tests.support.command import CHECKOUT

HOST_SCRIPTS = {path.stem for path in (resources.PACKAGE / "engine/shell").glob("*.sh")}
GUEST_SCRIPTS = sorted((resources.PACKAGE / "guest").glob("*.sh"))
TOOLS = [
    path
    for path in sorted([*CHECKOUT.glob("scripts/*"), *CHECKOUT.glob(".ci/*")])
    if path.is_file() and re.match(rb"#!.*\b(ba)?sh\b", path.read_bytes())
]


def shellcheck(text, *options):
    done = subprocess.run(["shellcheck", *options, "-"], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", sorted(HOST_SCRIPTS - {"common"}))
def test_a_host_script_with_its_variables(name):
    """What hosts get has no comments, so the directives are taken from the files."""
    variables = scripts.script(name)[2].partition("export LC_ALL")[0]
    files = (resources.PACKAGE / f"engine/shell/{each}.sh" for each in ("common", name))
    # A script need not use every function of common.sh.
    shellcheck(variables + "".join(path.read_text() for path in files), "-sbash", "-eSC2317")


@pytest.mark.parametrize("path", GUEST_SCRIPTS, ids=lambda path: path.name)
def test_a_guest_script(path):
    shellcheck(path.read_text(), "-sdash", "-eSC2154")  # The kernel sets the fs_ variables.


@pytest.mark.parametrize("path", TOOLS, ids=lambda path: path.name)
def test_a_development_script(path):
    shellcheck(path.read_text(), "--severity=warning")
