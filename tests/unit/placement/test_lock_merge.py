"""`lock` after git could not merge two branches' locks."""

import subprocess

import pytest

from tests.support.revisions import commit, git
from tests.support.specs import TEXT, run, write


@pytest.mark.parametrize("style", ["merge", "diff3"])
def test_lock_joins_two_branches_that_each_add_a_tenant(tmp_path, style):
    git(write(tmp_path, TEXT), "init", "-q", "-b", "base")
    run("lock", "-f", tmp_path)
    commit(tmp_path)
    for name in "xy":
        git(tmp_path, "checkout", "-qb", name, "base")
        tenant = {"key": {"env": name}, "agents": {"a": {"image": "web"}}}
        run("lock", "-f", write(tmp_path, {"tenants": {name: tenant}}, f"tenants/{name}.yaml"))
        commit(tmp_path)
    with pytest.raises(subprocess.CalledProcessError):
        git(tmp_path, "-c", f"merge.conflictStyle={style}", "merge", "x")
    assert "run `fleetspec lock`" in run("lock", "--locked", "-f", tmp_path).stderr
    assert run("lock", "-f", tmp_path).returncode == 0
    assert run("lock", "--locked", "-f", tmp_path).returncode == 0
    assert "place x/a alpha\nplace y/a alpha\n" in (tmp_path / "fleet.lock").read_text()


def test_sides_that_disagree_are_left_to_the_operator(tmp_path):
    run("lock", "-f", write(tmp_path, TEXT))
    lock, ours = tmp_path / "fleet.lock", "place sales/clerk alpha\n"
    both = f"<<<<<<< HEAD\n{ours}=======\nplace sales/clerk beta\n>>>>>>> other\n"
    lock.write_text(text := lock.read_text().replace(ours, both))
    assert "`place sales/clerk` contradicts" in run("lock", "-f", tmp_path).stderr
    assert lock.read_text() == text
