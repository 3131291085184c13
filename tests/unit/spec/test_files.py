"""No part of a fleet is skipped in silence, and other tools' files can sit beside it."""

import pytest

from tests.support.revisions import changes, commit, git
from tests.support.specs import TEXT, run, write

TENANT = "tenants: {b: {key: {env: B}, agents: {x: {image: web}}}}"
COMPOSE = "services: {db: {image: postgres}}"


@pytest.mark.parametrize("command", ["validate", "lock"])
def test_naming_one_file_warns_of_each_part_left_unread(tmp_path, command):
    write(write(tmp_path, TEXT), TENANT, "tenants/b.yaml")
    write(tmp_path, "blueprints: {}", "catalog.yml")
    write(write(tmp_path, COMPOSE, "compose.yaml"), TEXT, "staging.yaml")
    result = run(command, "-f", tmp_path / "fleet.yaml")
    assert result.returncode == 0
    named = [line.partition(": ")[0] for line in result.stderr.splitlines() if "not read" in line]
    assert named == [str(tmp_path / "catalog.yml"), str(tmp_path / "tenants/b.yaml")]


def test_other_tools_files_are_left_out_also_in_an_earlier_commit(tmp_path):
    write(write(tmp_path, TEXT), COMPOSE, "compose.yaml")
    write(tmp_path, "a: !ENV B", "mkdocs.yml")
    git(tmp_path, "init", "-q")
    commit(tmp_path)
    assert ".fleetspecignore" in run("validate", "-f", tmp_path).stderr
    write(tmp_path, "compose.*\r\nmkdocs.yml\r\n".encode("utf-8-sig"), ".fleetspecignore")
    assert changes(tmp_path, "HEAD") == []
    commit(tmp_path)
    assert changes(tmp_path, "HEAD") == []


def test_ignoring_a_tenant_is_neither_silent_nor_hidden_from_diff(tmp_path):
    git(write(write(tmp_path, TEXT), TENANT, "tenants/b.yaml"), "init", "-q")
    commit(tmp_path)
    write(tmp_path, "b.yaml", ".fleetspecignore")
    result = run("diff", "-f", tmp_path, "--against", "HEAD")
    assert "b.yaml: warning" in result.stderr
    assert "b/x" in result.stdout


def test_init_leaves_compose_files_out(tmp_path):
    run("init", tmp_path)
    assert run("validate", "-f", write(tmp_path, COMPOSE, "docker-compose.yml")).returncode == 0
