"""Which of the operator's files `copy` puts into an image."""

import pytest

from fleetspec import spec
from tests.support.image_fleets import files, fleet_copying
from tests.support.revisions import changes, commit, git
from tests.support.specs import run, write


def test_secrets_and_the_fleets_own_files_stay_out(tmp_path):
    fleet_copying(tmp_path, {".": "/x"}, agents={"a": {"secrets": {"T": {"file": "app/token"}}}})
    write(tmp_path, "a made-up token", "app/token")
    write(tmp_path, "a made-up key", "secrets/idle")
    write(tmp_path, "tenants: {idle: {key: {file: 'secrets/{tenant}'}}}", "tenants/idle.yaml")
    assert run("lock", "-f", tmp_path).returncode == 0
    assert files(tmp_path) == {"x/app/main.py"}
    assert run("lock", "--locked", "-f", tmp_path).returncode == 0
    said = run("validate", "-f", tmp_path).stderr
    assert all(name in said for name in ("secrets/sales", "app/token", "fleet.yaml"))


def test_a_secret_named_through_a_link_stays_out(tmp_path):
    fleet_copying(tmp_path, {".": "/x"}, key="vault/sales")
    (tmp_path / "vault").symlink_to("secrets")
    assert files(tmp_path) == {"x/app/main.py"}


def test_copying_a_secret_by_name_is_refused(tmp_path):
    with pytest.raises(spec.SpecError, match="names as a secret"):
        spec.load(fleet_copying(tmp_path, {"secrets/sales": "/key"}))


def test_an_untracked_secret_is_no_change(tmp_path):
    git(write(fleet_copying(tmp_path, {".": "/x"}), "secrets/\n", ".gitignore"), "init", "-q")
    run("lock", "-f", tmp_path)
    commit(tmp_path)
    assert changes(tmp_path, "HEAD") == []
