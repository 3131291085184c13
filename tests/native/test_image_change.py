"""What a new image does to an agent's files, on a real overlay file system."""

import contextlib
import dataclasses
import os
import shutil
import sqlite3
import subprocess

import pytest

from fleetspec.guest import filesystem, migration
from fleetspec.guest.image import Program, User

PROGRAM = Program(command=["true"], env={}, workdir="/", user=User())


class Disk:
    """An agent's disk, mounted under one image after another."""

    def __init__(self, top, monkeypatch):
        self.image, self.root, self.disk = top / "image", top / "root", top / "disk"
        self.notes = []
        for directory in (self.root, self.disk / "upper", self.disk / "work"):
            directory.mkdir(parents=True)
        for name, value in {"IMAGE": self.image, "ROOT": self.root, "DISK": self.disk}.items():
            monkeypatch.setattr(filesystem, name, value)
        monkeypatch.setattr(filesystem, "_mount_disk", lambda: None)
        monkeypatch.setattr(filesystem, "_mount_overlay", self._mount)
        monkeypatch.setattr(os, "sync", lambda: None)

    def _mount(self, upper, work, *_):
        options = f"lowerdir={self.image},upperdir={upper},workdir={work}"
        filesystem._mount("overlay", self.root, "overlay", 0, options)
        (self.root / "etc").mkdir(exist_ok=True)

    def unmount(self):
        if os.path.ismount(self.root):
            subprocess.run(["umount", self.root], check=True)

    def boot(self, files, persist=None, **program):
        self.unmount()
        shutil.rmtree(self.image, ignore_errors=True)
        self.image.mkdir()
        for name, content in files.items():
            path = self.image / name
            path.parent.mkdir(parents=True, exist_ok=True)
            content(path) if callable(content) else path.write_text(f"{content}\n")
            os.utime(path, (1, 1), follow_symlinks=False)
        program = dataclasses.replace(PROGRAM, **program)
        filesystem.mount_root(os.urandom(8).hex(), persist, program, self.notes.append)

    def sh(self, line):
        done = subprocess.run(["sh", "-ec", line], cwd=self.root, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    def write(self, *names):
        for name in names:
            self.sh(f"mkdir -p $(dirname {name}); echo mine > {name}")


@pytest.fixture
def disk(tmp_path, monkeypatch):
    disk = Disk(tmp_path, monkeypatch)
    yield disk
    disk.unmount()


def database(*rows):
    def fill(path):
        with contextlib.closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("CREATE TABLE IF NOT EXISTS chat (line)")
            connection.executemany("INSERT INTO chat VALUES (?)", [(row,) for row in rows])

    return fill


def lines(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return [line for (line,) in connection.execute("SELECT line FROM chat")]


@pytest.mark.parametrize(
    "path",
    [
        "app/chat.db",
        "workspace/main.py",
        "workspace/.venv/lib/site-packages/tool.py",
        "var/lib/postgresql/base/1",
        "opt/agent/memory.json",
        "usr/src/app/uploads/a.png",
        "usr/share/search/data/index",
        "etc/agent/session-key",
        "tmp/draft",
    ],
)
def test_what_the_agent_made_is_kept(disk, path):
    disk.boot({"app/main.py": "old"})
    disk.write(path)
    disk.boot({"app/main.py": "new", "usr/src/app/main.js": "new", "etc/passwd": "new"})
    assert disk.sh(f"cat {path} app/main.py") == ["mine", "new"]


def test_a_written_persist_keeps_only_its_paths(disk):
    disk.boot({})
    disk.write("app/chat.db", "data/notes")
    disk.boot({}, persist=["/data"])
    assert disk.sh("find . -type f | sort") == ["./data/notes", "./etc/hosts"]


@pytest.mark.parametrize("path", ["app/main.py", "app/run", "etc/nginx/site", "app/package.json"])
def test_the_images_code_and_settings_win_and_the_agents_version_is_set_aside(disk, path):
    for _ in range(2):
        disk.boot({path: "#!old"})
        disk.write(path)
        disk.boot({path: "#!new"})
        assert disk.sh(f"cat {path} .{migration.REPLACED}/{path}") == ["#!new", "mine"]
        assert f"the new image replaced /{path}" in disk.notes.pop()


@pytest.mark.parametrize("path", ["app/state.json", "app/MEMORY.md", "home/me/project/main.py"])
def test_data_that_came_with_the_image_keeps_the_agents_changes(disk, path):
    disk.boot({path: "seed"})
    disk.write(path)
    disk.boot({path: "another-seed"})
    assert disk.sh(f"cat {path}") == ["mine"]


def test_a_database_from_the_image_keeps_its_rows_and_gets_no_foreign_journal(disk):
    disk.boot({"app/db": database("seed")})
    database("hello")(disk.root / "app/db")
    for _ in range(2):
        disk.boot({"app/db": database("another seed"), "app/db-wal": "x", "app/db-journal": "x"})
        assert disk.sh("ls app") == ["db"]
        assert lines(disk.root / "app/db") == ["seed", "hello"]
    assert "kept the agent's /app/db" in disk.notes[0]


def test_installed_packages_go_but_a_database_among_them_stays(disk):
    packages = "usr/local/lib/python3/site-packages"
    image = {"app/node_modules/left/index.js": "", "var/lib/dpkg/status": "image"}
    disk.boot(image)
    disk.write("usr/bin/tool", "app/node_modules/extra/a.js", "var/lib/dpkg/status")
    disk.write(f"{packages}/chat/code.py", f"{packages}/other/code.py")
    database("hello")(disk.root / packages / "chat/chat.db")
    disk.boot(image)
    assert disk.sh(
        f"cat var/lib/dpkg/status; ls app/node_modules; find {packages}/* usr/bi[n] || :"
    ) == [
        "image",
        "left",
        f"{packages}/chat",
        f"{packages}/chat/chat.db",
    ]


def test_deletions_bytecode_and_changes_of_owner_hide_nothing(disk):
    names = ("app/gone.py", "app/static/logo", "app/prompts/system.txt", "app/main.py")
    disk.boot(dict.fromkeys(names, "old"))
    disk.sh("rm -r app/gone.py app/static; mkdir app/static; chown -R 7 app/prompts")
    disk.write("app/static/upload", "app/__pycache__/main.pyc")
    disk.boot(dict.fromkeys(names, "new"))
    assert disk.sh(f"cat {' '.join(names)} app/static/upload") == [*["new"] * 4, "mine"]
    assert not (disk.root / "app/__pycache__").exists()


def test_content_with_a_preserved_time_is_set_aside_and_not_deleted(disk):
    image = {"app/state.json": "seed", "app/logo": "same"}
    disk.boot(image)
    disk.sh("echo mine > saved; touch -d @9 saved; cp -p saved app/state.json; chown 7 app/logo")
    disk.boot(image)
    assert disk.sh(f"cd .{migration.REPLACED}/app; ls; cat *") == ["state.json", "mine"]


def test_a_volume_that_would_fill_the_disk_is_not_copied(disk):
    def huge(path):
        with path.open("wb") as file:
            file.truncate(shutil.disk_usage(disk.disk).total)

    disk.boot({"models/weights": huge}, volumes=("/models",))
    assert not (disk.disk / "upper/models").exists()


def test_links_are_not_followed_on_either_side(disk, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "main.py").write_text("outside")
    disk.boot({})
    disk.write("store/main.py")
    disk.sh(f"ln -s {outside} app; ln -s {outside} .{migration.REPLACED}")
    disk.boot({"app/main.py": "new", "store": lambda path: path.symlink_to(outside)})
    assert disk.sh(f"cat app/main.py .{migration.REPLACED}/store/main.py") == ["new", "mine"]
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("main.py", "outside")]


def test_a_volume_stays_whole(disk):
    disk.boot(dict.fromkeys(("db/1", "db/2", "db/3"), "old"), volumes=("/db",))
    disk.sh("echo mine > db/1; rm db/2")
    disk.boot(dict.fromkeys(("db/1", "db/2", "db/3", "db/4"), "new"))
    assert disk.sh("ls db; cat db/*") == ["1", "3", "mine", "old"]


def test_code_in_a_volume_still_follows_the_image(disk):
    disk.boot({"app/main.py": "old"}, volumes=("/app",))
    disk.write("app/chat.db")
    disk.boot({"app/main.py": "new"}, volumes=("/app",))
    assert disk.sh("cat app/main.py app/chat.db") == ["new", "mine"]


def test_a_new_user_gets_the_agents_files_and_not_the_systems_directories(disk):
    disk.boot({"app/main.py": "", "etc/passwd": ""})
    disk.write("app/chat.db", "etc/hostname", "workspace/a")

    def owned_directory(path):
        path.touch()
        os.chown(path.parent, 7, 7)

    disk.boot({"app/main.py": owned_directory, "etc/passwd": ""}, user=User(7, 7))
    assert disk.sh("stat -c %u app app/chat.db workspace workspace/a etc") == [*"7777", "0"]
