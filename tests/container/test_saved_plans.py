"""Saved plans, and the commit that hosts remember."""

import shutil

import pytest

from tests.container.harness import (
    CANARY,
    CURRENT,
    ONLY_CANARY,
    apply,
    git,
    has,
    kill_at,
    release,
    revise,
)
from tests.support.waiting import fails


@pytest.fixture
def saved(lab, tmp_path):
    """A plan for a change to the canary, and the change's mark."""
    mark = revise(lab)
    lab.run("plan", *ONLY_CANARY, "--out", tmp_path / "plan")
    return tmp_path / "plan", mark


@pytest.mark.full
def test_a_saved_plan_is_tied_to_the_spec_survives_a_kill_and_is_not_applied_twice(lab, saved):
    plan, mark = saved
    with lab.restoring_fleet():
        revise(lab)
        assert "changed since" in fails(lab, "apply", "--yes", plan)

    lab.fleet_file.write_text("# A comment is no change.\n" + lab.fleet_file.read_text())
    kill_at(lab, "scheduler", plan)
    apply(lab, plan)
    assert has(lab, CANARY, mark)
    assert not has(lab, "lab-2", mark)

    applied = release(lab)
    assert "1 unchanged" in apply(lab, plan).stdout
    assert release(lab) == applied


@pytest.mark.full
def test_a_host_that_matches_neither_side_is_refused(lab, saved):
    plan, _ = saved
    lab.ssh(CANARY, f"echo >> {CURRENT}/host.json")
    assert "neither what the plan found" in fails(lab, "apply", "--yes", plan)

    with lab.restoring_fleet():
        other = revise(lab)
        apply(lab, *ONLY_CANARY)
    assert "neither what the plan found" in fails(lab, "apply", "--yes", plan)
    assert has(lab, CANARY, other)


@pytest.mark.full
def test_an_older_commit_needs_rollback(lab):
    def commit(message):
        git(lab, "commit", "-q", "--allow-empty", "-m", message, "fleet.yaml")
        return git(lab, "rev-parse", "HEAD").strip()

    git(lab, "init", "-q")
    try:
        git(lab, "add", "fleet.yaml")
        old_mark, old = revise(lab), commit("Old")
        new_mark = revise(lab)
        commit("New")
        apply(lab, *ONLY_CANARY)
        newest = commit("Change nothing")
        apply(lab, *ONLY_CANARY)
        assert newest in lab.ssh(CANARY, f"cat {CURRENT}/applied.json").stdout

        git(lab, "checkout", "-q", old)
        assert f"has commit {newest[:12]}" in fails(lab, "apply", "--yes", *ONLY_CANARY)
        assert has(lab, CANARY, new_mark)
        apply(lab, "--rollback", *ONLY_CANARY)
        assert has(lab, CANARY, old_mark)
    finally:
        shutil.rmtree(lab.directory / ".git")
