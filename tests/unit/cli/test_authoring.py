"""The commands that write and review a spec."""

import json
import shutil
import stat

import pytest

from fleetspec import spec
from tests.support.command import CHECKOUT
from tests.support.revisions import changes, commit, git
from tests.support.specs import TEXT, document, run, tree, with_agent, write


@pytest.fixture
def repository(tmp_path):
    git(tmp_path, "init", "-q")
    commit(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["fleet", "My Fleet!", "null", "\u8266\u968a"])
def test_init_writes_a_fleet_that_apply_accepts(tmp_path, name):
    assert run("init", tmp_path / name).returncode == 0
    assert spec.load(tmp_path / name).tenants["demo"].agents


@pytest.mark.parametrize("ignored", [None, "*.log\n"])
def test_init_makes_a_fresh_private_key_that_git_ignores(repository, ignored):
    if ignored:
        write(repository / "a", ignored, ".gitignore")
    for name in "ab":
        run("init", repository / name)
    first, second = (repository / name / "secrets/demo/key" for name in "ab")
    assert first.read_bytes() != second.read_bytes()
    assert stat.S_IMODE(first.stat().st_mode) == 0o600
    assert "secrets" not in git(repository, "status", "--short", "--untracked-files")


@pytest.mark.parametrize("name", ["fleet.yaml", "secrets/demo/key", "notes"])
def test_init_overwrites_nothing(tmp_path, name):
    assert run("init", write(tmp_path, "mine", name)).returncode == 2
    assert tree(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("name", ["one-host", "many-tenants"])
def test_the_inventories_are_fleets_that_apply_accepts(name):
    result = run("validate", "-f", CHECKOUT / "inventories" / name, "--json")
    assert (result.returncode, json.loads(result.stdout)["refused"]) == (0, [])


def test_validate_reports_errors_as_text_and_json(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, with_agent("prot: 80")))
    result = run("validate", "--json")
    message = "unknown key `prot` in clerk; did you mean `port`?"
    assert (result.returncode, result.stderr) == (2, f"fleet.yaml:15: {message}\n")
    assert json.loads(result.stdout) == {
        "valid": False,
        "problems": [{"file": "fleet.yaml", "line": 15, "message": message}],
    }


def test_validate_fails_what_apply_would_refuse(tmp_path):
    result = run("validate", "-f", write(tmp_path, with_agent("env: {A: '{instance}'}")))
    assert result.returncode == 2
    assert "fleet.yaml:15: `tenants.sales.agents.clerk.env.A` with {instance}" in result.stderr


def test_lock_writes_sorted_lines_and_locked_writes_nothing(tmp_path):
    fleet, file = write(tmp_path, TEXT), tmp_path / "fleet.lock"
    assert (run("lock", "-f", fleet, "--locked").returncode, file.exists()) == (2, False)
    assert run("lock", "-f", fleet).returncode == 0
    written = file.read_text()
    assert written.splitlines() == sorted(written.splitlines())
    assert "\nplace sales/clerk alpha\n" in written
    assert "\ninput image/web image-" in written
    file.write_bytes(written.replace("\n", "\r\n").encode())
    assert run("lock", "-f", fleet, "--locked").returncode == 0
    stale = run("lock", "-f", write(fleet, TEXT.replace("[busybox]", "[nginx]")), "--locked")
    assert (stale.returncode, "out of date (image/web, " in stale.stderr) == (2, True)
    assert file.read_text() == written


def test_an_instance_moves_only_when_forgotten_and_the_diff_shows_the_loss(tmp_path):
    old, new = write(tmp_path / "old", document(hosts=["alpha"])), tmp_path / "new"
    run("lock", "-f", old)
    write(shutil.copytree(old, new), document(hosts=["beta"]))
    assert "--forget alpha" in run("lock", "-f", new).stderr
    assert "did you mean `alpha`" in run("lock", "-f", new, "--forget", "alpah").stderr
    assert run("lock", "-f", new, "--forget", "alpha").returncode == 0
    assert ("destroyed", "sales/clerk", "starts blank on beta") in changes(new, old)


def test_a_lock_serves_one_fleet(tmp_path):
    run("lock", "-f", write(tmp_path, TEXT))
    other = write(tmp_path, document(name="other"), "other.yaml") / "other.yaml"
    assert "this lock is of the fleet `shop`" in run("lock", "-f", other).stderr


@pytest.mark.parametrize("directory", [".", "ops/the fleet"])
@pytest.mark.parametrize("file", ["", "fleet.yaml"])
def test_diff_against_a_git_revision(repository, directory, file):
    fleet = write(repository / directory, TEXT)
    assert changes(fleet / file, "HEAD") == [("host_added", ""), ("added", "sales/clerk")]
    commit(repository)
    assert changes(fleet / file, "HEAD") == []
    write(fleet, with_agent("vcpus: 2"))
    status = git(repository, "status", "--short")
    assert changes(fleet / file, "HEAD") == [("restarted", "sales/clerk", "vcpus 1 -> 2")]
    assert git(repository, "status", "--short") == status


def test_diff_reads_the_copied_files_as_they_were(repository):
    copies = "copy: {../app: /app, ./built: /built, ./linked: /linked}"
    fleet = write(repository / "fleet", TEXT.replace("packages: [busybox]", copies))
    for name, content in {
        ".gitignore": "built",
        "fleet/built": "",
        "app/a": "",
        "lib/b": "",
    }.items():
        write(repository, content, name)
    (fleet / "linked").symlink_to("../lib")
    commit(repository)
    assert changes(fleet, "HEAD") == []
    for name in ("app/a", "lib/b"):
        write(repository, "changed", name)
        assert changes(fleet, "HEAD") == [("restarted", "sales/clerk", "new image")]
        commit(repository)


def test_diff_sees_a_tenants_file_that_was_deleted(repository):
    write(repository, TEXT)
    write(repository, "tenants: {hr: {key: {env: K}, agents: {a: {image: web}}}}", "tenants/h.yaml")
    commit(repository)
    shutil.rmtree(repository / "tenants")
    assert changes(repository, "HEAD") == [("destroyed", "hr/a")]


def test_diff_names_the_revision_when_the_old_spec_is_the_broken_one(repository):
    commit(write(repository, with_agent("prot: 80")))
    result = run("diff", "-f", write(repository, TEXT), "--against", "HEAD")
    assert (result.returncode, result.stderr.startswith("HEAD:fleet.yaml:15: ")) == (2, True)


@pytest.mark.parametrize("against", ["mian", "--output=x", ""])
def test_diff_refuses_what_is_neither_a_fleet_nor_a_revision(repository, against):
    result = run("diff", "-f", write(repository, TEXT), f"--against={against}")
    assert (result.returncode, result.stderr.startswith("--against: ")) == (2, True)


def test_diff_exits_1_when_a_rule_fails(tmp_path):
    old, new = write(tmp_path / "old", TEXT), write(tmp_path / "new", with_agent("disk: 1GiB"))
    result = run("diff", "-f", new, "--against", old / "fleet.yaml", "--format", "markdown")
    assert result.returncode == 1
    assert "- FAIL refused: sales/clerk" in result.stdout
