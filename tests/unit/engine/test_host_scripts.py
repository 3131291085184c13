"""The host's scripts, run on temporary directories, with systemd left out."""

import re
import shlex
import subprocess
from types import SimpleNamespace

import pytest

from fleetspec.contract import layout
from fleetspec.engine import scripts
from fleetspec.planning import observed
from fleetspec.planning.release import WantedRelease

KEY = "secrets/tenants/demo/keys/0"
WITHOUT_SYSTEMD = "systemctl() { [ $1 != is-active ]; }; systemd-run() { :; }\n"
FILES = {
    layout.HOST_FILE: (b'{"runtime": "any"}', 0o644),
    "agents/secrets/secrets/vm.json": (b"a tenant and an agent can have that name", 0o644),
}


class Machine:
    def __init__(self, root):
        self.root, self.etc, self.storage = root, root / "etc", root / "the storage"
        (self.etc / "releases").mkdir(parents=True)
        self.storage.mkdir()

    def run(self, name, *arguments, stdin=b""):
        def moved(match):
            path = match[2].replace(layout.CONFIG_ROOT, "etc").replace("/run/", "")
            return f"{match[1]}={shlex.quote(str(self.root / path))}"

        command = scripts.script(name, *map(str, arguments))
        command[2] = WITHOUT_SYSTEMD + re.sub(r"(?m)^([A-Z_]+)=(/\S+)$", moved, command[2])
        return subprocess.run(command, input=stdin, capture_output=True, check=False)

    def step(self, *arguments, stdin=b""):
        done = self.run("release", *arguments, stdin=stdin)
        assert done.returncode == 0, done.stderr

    def switch(self, name, secret):
        release = self.release(secret)
        self.step("stage", name, self.storage, stdin=release.archive())
        self.step("switch", name)
        return release

    def apply(self, name, secret):
        release = self.switch(name, secret)
        self.step("confirm", "{}")
        return release

    def release(self, secret):
        config = SimpleNamespace(fleet="fleet", host="host", storage=str(self.storage))
        return WantedRelease.make(config, FILES, {KEY: secret}, b"digest key", {})

    def observe(self):
        return observed.parse(self.run("observe", self.storage).stdout.decode().splitlines())

    def secrets_in(self, directory):
        found = subprocess.run(["grep", "-rh", "planted", directory], capture_output=True)
        return sorted(found.stdout.split())

    def keep_secrets_in_the_release(self):
        """Gives the current release the layout that earlier versions wrote."""
        link = self.etc / "current/secrets"
        target = link.resolve()
        link.unlink()
        target.rename(link)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def without_owners(listing):
    return {path: re.sub(r" \d+:\d+", "", entry) for path, entry in listing.items()}


def test_secrets_are_only_in_the_storage_directory_and_are_observed_as_planned(machine):
    release = machine.apply("one", b"planted-1")
    assert (machine.etc / "current" / KEY).read_bytes() == b"planted-1"
    assert machine.secrets_in(machine.etc) == []
    assert machine.secrets_in(machine.storage) == [b"planted-1"]
    assert without_owners(machine.observe().listing) == without_owners(release.listing)


def test_edits_to_secrets_and_to_their_place_are_observed(machine):
    machine.apply("one", b"planted-1")
    applied = machine.observe().listing
    (machine.etc / "current" / KEY).write_text("edited")
    (machine.etc / "current/secrets").chmod(0o755)
    assert dict(machine.observe().listing.items() - applied.items()).keys() == {KEY, "secrets/"}
    machine.keep_secrets_in_the_release()
    assert machine.observe().listing["secrets"] != applied["secrets"]


@pytest.mark.parametrize("is_upgrade", [False, True])
def test_the_previous_secrets_stay_for_a_revert_and_go_after_the_soak(machine, is_upgrade):
    machine.apply("one", b"planted-1")
    if is_upgrade:
        machine.keep_secrets_in_the_release()
    machine.apply("two", b"planted-2")
    machine.step("revert", "confirmed")
    assert (machine.etc / "current" / KEY).read_bytes() == b"planted-1"
    assert machine.secrets_in(machine.root) == [b"planted-1"]

    machine.switch("three", b"planted-3")
    machine.step("retire")  # An unconfirmed release still needs the way back.
    machine.step("confirm", "{}")
    assert machine.secrets_in(machine.root) == [b"planted-1", b"planted-3"]
    assert machine.observe().previous_secrets
    machine.step("retire")
    assert machine.secrets_in(machine.root) == machine.secrets_in(machine.storage) == [b"planted-3"]
    assert not machine.observe().previous_secrets
    assert b"no earlier release" in machine.run("release", "revert", "confirmed").stderr


def test_a_switch_that_was_cut_short_does_not_cost_the_current_release_its_secrets(machine):
    machine.apply("one", b"planted-1")
    (machine.etc / "previous").symlink_to("releases/one")
    machine.step("retire")
    assert (machine.etc / "current" / KEY).read_bytes() == b"planted-1"


def test_an_upload_that_fails_or_is_never_switched_to_leaves_no_secret(machine):
    archive = machine.release(b"planted-1").archive()
    assert machine.run("release", "stage", "one", machine.storage, stdin=archive[:-4]).returncode
    assert machine.secrets_in(machine.root) == []
    machine.step("stage", "two", machine.storage, stdin=archive)
    machine.step("revert")
    assert machine.secrets_in(machine.root) == []


def test_a_new_storage_path_leaves_no_secret_in_the_old_one(machine):
    machine.apply("one", b"planted-1")
    machine.storage = machine.root / "other"
    machine.apply("two", b"planted-2")
    machine.step("retire")
    assert machine.secrets_in(machine.root) == [b"planted-2"]


def test_a_link_that_was_pointed_elsewhere_by_hand_has_nothing_there_deleted(machine):
    machine.apply("one", b"planted-1")
    (own := machine.root / "home/keys").mkdir(parents=True)
    (own / "key").write_text("the operator's")
    (machine.etc / "current/secrets").unlink()
    (machine.etc / "current/secrets").symlink_to(own)
    machine.apply("two", b"planted-2")
    machine.step("retire")
    assert (own / "key").read_text() == "the operator's"


def test_the_fact_and_the_observation_agree_on_whether_an_artifact_is_intact(machine, tmp_path):
    def verdicts():
        lines = machine.run("observe", machine.storage, "guest").stdout.decode().splitlines()
        fact = machine.run("intact", installed)
        assert fact.returncode == 0
        return fact.stdout == b"yes\n", observed.parse(lines).artifacts.get("guest", False)

    installed = machine.storage / "artifacts/guest"
    installed.parent.mkdir()
    assert verdicts() == (False, False)
    build = f"echo x >initrd; sha256sum initrd >{layout.CHECKSUMS}; tar c initrd {layout.CHECKSUMS}"
    tar = subprocess.check_output(build, shell=True, cwd=tmp_path)
    assert machine.run("artifact", installed.parent, "guest", stdin=tar).returncode == 0
    assert verdicts() == (True, True)
    (installed / "initrd").touch()
    assert verdicts() == (True, True)
    (installed / "initrd").write_text("y\n")
    assert verdicts() == (False, False)
