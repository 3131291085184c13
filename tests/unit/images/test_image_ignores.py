"""Ignore files decide what a copied directory leaves out, and the commands say so."""

import json
import socket

import pytest

from fleetspec import spec
from fleetspec.images import recipe, sources
from tests.support import command
from tests.support.image_fleets import files, fleet_copying
from tests.support.revisions import changes, commit, git
from tests.support.specs import run, write


def fleet_with(directory, contents, copy="./app"):
    for name, content in contents.items():
        write(directory, content, name)
    return fleet_copying(directory, {copy: "/x"})


CASES = {
    "git": ({".gitignore": "*.log\n/app/dist/\n"}, "dist/a.js b.log src/c.log", "src/dist/d"),
    "nested": ({".gitignore": "*.log", "app/s/.gitignore": "!*.log"}, "a.log", "s/b.log"),
    "git keeps a directory closed": ({".gitignore": "d/\n!app/d/a"}, "d/a", ""),
    "docker is anchored": (
        {"app/.dockerignore": "*.md\n./tmp/\n**/*.o"},
        "a.md tmp s/b.o",
        "s/c.md",
    ),
    "docker opens a directory": ({"app/.dockerignore": "*\n!main.py\n!s/a"}, "b s/b", "s/a"),
    "docker does not overrule git": (
        {".gitignore": ".env", "app/.dockerignore": "!.env"},
        ".env",
        "",
    ),
    "build output": (
        {".gitignore": "dist/\nlib/", ".fleetspecignore": "!/app/lib/\n!app/dist/a\n*.map"},
        "dist/b lib/c.map",
        "dist/a lib/dist/b",
    ),
    "windows": ({".gitignore": "*.log\r\nb\r\n".encode("utf-16")}, "a.log b", ""),
    "the macOS template": ({".gitignore": "Icon\r\r\n!\n[z-a]\nb"}, "b", "Icon/a"),
    "never": ({".fleetspecignore": "!*\n!.git"}, ".git/config s/.git", "__pycache__/a.pyc"),
}


@pytest.mark.parametrize(("rules", "lost", "kept"), CASES.values(), ids=CASES)
def test_ignore_files_are_honoured(tmp_path, rules, lost, kept):
    fleet_with(tmp_path, rules | {f"app/{name}": "" for name in f"{lost} {kept}".split()})
    found = {name[2:] for name in files(tmp_path) if not name.endswith("ignore")}
    assert found == {"main.py", *kept.split()}


def test_a_path_that_copy_names_is_copied_though_ignored(tmp_path):
    contents = {".gitignore": "*.log\nbuild/", "build/out/a": "", "build/out/b.log": ""}
    assert files(fleet_with(tmp_path, contents, "./build/out")) == {"x/a"}
    assert files(fleet_with(tmp_path, contents, "./build/out/b.log")) == {"x"}


@pytest.mark.parametrize(
    "rules", [{"out/.gitignore": "*"}, {".gitignore": "out/*\n!out/.gitkeep", "out/.gitkeep": ""}]
)
def test_a_named_directory_whose_whole_content_git_ignores_is_copied(tmp_path, rules):
    assert "x/lib/a" in files(fleet_with(tmp_path, rules | {"out/lib/a": ""}, "./out"))


def test_no_pattern_and_no_name_brings_in_a_secret_or_git(tmp_path):
    fleet_with(tmp_path, {".fleetspecignore": "!*\n!secrets/sales", ".git/config": ""}, ".")
    assert files(tmp_path) == {"x/app/main.py"}
    with pytest.raises(spec.SpecError, match="git's own"):
        spec.load(fleet_with(tmp_path, {}, ".git/config"))


def test_only_ignore_files_of_the_repository_count(tmp_path):
    contents = {".gitignore": "a", "repo/.gitignore": "b", "repo/.git/info/exclude": "c"}
    fleet_with(tmp_path, contents)
    fleet = fleet_with(tmp_path / "repo/fleet", {f"app/{name}": "" for name in "abc"})
    assert files(fleet) == {"x/main.py", "x/a", "x/c"}


def test_ignored_files_restart_nothing_and_are_named(tmp_path):
    git(write(tmp_path, ".DS_Store\n*.pyc\nsecrets/", ".gitignore"), "init", "-q")
    fleet = fleet_with(tmp_path / "fleet", {"app/old": "", "app/tracked.pyc": ""})
    run("lock", "-f", fleet)
    git(fleet, "add", "-f", "app/tracked.pyc")
    commit(tmp_path)
    fleet_with(fleet, {"app/.DS_Store": "", "app/__pycache__/main.pyc": ""})
    assert changes(fleet, "HEAD") == []
    locked = run("lock", "--locked", "-f", fleet)
    assert locked.returncode == 0
    assert "app/.DS_Store" in locked.stderr

    write(fleet, "print(2)", "app/main.py")
    (fleet / "app/old").rename(fleet / "app/new")
    said = run("diff", "-f", fleet, "--against", "HEAD").stdout
    assert "web: added /x/new; changed /x/main.py; removed /x/old" in said


def test_plan_names_what_is_left_out_before_it_asks_a_host(tmp_path):
    file = fleet_with(tmp_path, {".gitignore": "*.log", "app/a.log": ""}) / "fleet.yaml"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        document = json.loads(file.read_text())
        ssh = {"port": closed.getsockname()[1]}
        document["hosts"]["alpha"] |= {"address": "127.0.0.1", "ssh": ssh}
        run("lock", "-f", write(tmp_path, document))
        said = command.finish(command.start("plan", "-f", tmp_path), check=False).stderr
    assert "the image web leaves out 1 path (listed in .gitignore): app/a.log" in said


def test_build_output_that_the_earlier_lock_covers_is_no_change(tmp_path):
    contents = {".gitignore": "dist/\nsecrets/", ".fleetspecignore": "!dist/", "app/dist/a": ""}
    git(fleet_with(tmp_path, contents), "init", "-q")
    run("lock", "-f", tmp_path)
    commit(tmp_path)
    assert changes(tmp_path, "HEAD") == []
    write(tmp_path, "rebuilt", "app/dist/a")
    assert changes(tmp_path, "HEAD") == [("restarted", "sales/clerk", "new image")]


def test_init_keeps_clutter_out_of_images(tmp_path):
    run("init", tmp_path)
    (image,) = spec.load(tmp_path).images.values()
    before = recipe.name(image, {})
    for name in ("__pycache__/agent.pyc", ".DS_Store", ".env", ".venv/bin/python"):
        write(tmp_path, "", f"notes/{name}")
    assert recipe.name(image, {}) == before


def test_the_schedulers_bundle_holds_no_bytecode(tmp_path, monkeypatch):
    for name in ("__init__.py", "part/a.py", "part/__pycache__/a.pyc"):
        write(tmp_path, "", name)
    monkeypatch.setattr(sources.resources, "PACKAGE", tmp_path)
    assert set(sources.package_files("part")) == {"fleetspec/__init__.py", "fleetspec/part/a.py"}
