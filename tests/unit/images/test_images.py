import hashlib
import os
import subprocess
import sys
import tarfile
import textwrap

import pytest

from fleetspec import images, spec
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.images import archive, cache, download, firecracker, tools
from tests.support.web import serving

pytestmark = pytest.mark.usefixtures("empty_cache")

SPEC = """\
version: 1
name: images
firecracker: {firecracker}
guest: {guest}
hosts:
  one: {{address: one.example, capacity: {{vcpus: 2, memory: 4GiB, disk: 50GiB}}}}
images:
  app: {image}
tenants:
  team:
    key: {{env: TEAM_KEY}}
    agents: {{bot: {{image: app}}}}
"""


def recipe(debian="packages: [python3]", command="run"):
    return f"{{debian: {{{debian}, copy: {{./app: /app}}}}, command: [{command}]}}"


def make_fleet(directory, firecracker='{version: "1.16.2"}', guest='{revision: ""}', image=None):
    if not (directory / "app").exists():
        (directory / "app").mkdir(parents=True)
        (directory / "app/main.py").write_text("print(1)\n")
    text = SPEC.format(firecracker=firecracker, guest=guest, image=image or recipe())
    (directory / "fleet.yaml").write_text(text)
    return spec.load(directory)


def image_name(fleet):
    return images.artifact_names(fleet)[1]["app"]


def release_fleet(directory, programs=firecracker.PROGRAMS, version="1.16.2", sha256=None):
    path = directory / "release.tgz"
    members = {firecracker.member_name(p, version): archive.File(p.encode()) for p in programs}
    archive.write(path, {**members, "../outside": archive.File(b"")})
    sha256 = sha256 or cache.sha256(path)
    return make_fleet(directory, f'{{version: "1.16.2", archive: release.tgz, sha256: "{sha256}"}}')


def build_firecracker(fleet):
    return images.build(fleet, images.artifact_names(fleet)[0].firecracker)


def unpacked(path):
    with tarfile.open(path) as tar:
        return {m.name: tar.extractfile(m).read() for m in tar if m.isreg()}


def test_naming_builds_nothing(tmp_path, empty_cache):
    common, by_image = images.artifact_names(make_fleet(tmp_path))
    assert common.firecracker.startswith("firecracker-1.16.2-")
    assert list(by_image) == ["app"]
    assert not empty_cache.exists()


def test_two_checkouts_agree_on_names(tmp_path):
    ours, theirs = make_fleet(tmp_path / "ours"), make_fleet(tmp_path / "theirs")
    (tmp_path / "theirs/.fleetspecignore").write_text("__pycache__/\n")
    app = tmp_path / "theirs/app"
    os.utime(app / "main.py", (1, 1))
    (app / "main.py").chmod(0o600)
    app.chmod(0o700)
    for clutter in ("__pycache__", ".git"):
        (app / clutter).mkdir()
        (app / clutter / "file").touch()
    assert images.artifact_names(ours) == images.artifact_names(theirs)


@pytest.mark.parametrize(
    "edit",
    [
        lambda app: (app / "main.py").write_text("print(2)\n"),
        lambda app: (app / "main.py").chmod(0o755),
        lambda app: (app / "main.py").rename(app / "other.py"),
        lambda app: (app / "empty").mkdir(),
        lambda app: (app / "link").symlink_to("/nowhere"),
        lambda app: (app / os.fsdecode(b"not-utf-8-\xff")).touch(),
    ],
)
def test_an_edit_of_copied_files_renames_the_image(tmp_path, edit):
    fleet = make_fleet(tmp_path)
    before = image_name(fleet)
    edit(tmp_path / "app")
    assert image_name(fleet) != before


@pytest.mark.parametrize(
    ("image", "renamed"),
    [
        (recipe("packages: [python3, curl]"), True),
        (recipe("packages: [python3], suite: bookworm"), True),
        (recipe("packages: [python3], revision: patched"), True),
        (recipe('packages: [python3], mirror: "https://mirror.example/debian"'), False),
        (recipe(command="other"), False),
        ('{oci: "registry.example/app:1"}', True),
    ],
)
def test_an_image_is_named_by_its_content(tmp_path, image, renamed):
    before = image_name(make_fleet(tmp_path))
    assert (image_name(make_fleet(tmp_path, image=image)) != before) == renamed


def test_a_new_revision_renames_the_guest(tmp_path):
    before, _ = images.artifact_names(make_fleet(tmp_path))
    after, _ = images.artifact_names(make_fleet(tmp_path, guest="{revision: patched}"))
    assert after.guest != before.guest
    assert after.scheduler == before.scheduler


def test_a_pipe_among_copied_files_is_refused_unread(tmp_path):
    fleet = make_fleet(tmp_path)
    os.mkfifo(tmp_path / "app/pipe")
    with pytest.raises(UsageError, match="app/pipe: an image cannot hold"):
        image_name(fleet)


def test_a_name_is_never_given_to_other_content(tmp_path):
    fleet = make_fleet(tmp_path)
    planned = image_name(fleet)
    (tmp_path / "app/main.py").write_text("edited after the plan")
    with pytest.raises(FleetspecError, match="input files changed"):
        images.build(fleet, planned)


def test_the_scheduler_artifact_holds_host_code_only(tmp_path):
    fleet = make_fleet(tmp_path)
    path = images.build(fleet, images.artifact_names(fleet)[0].scheduler)
    parts = {name.split("/")[1] for name in unpacked(path) if "/" in name}
    packages = {"api", "console", "contract", "e2b", "ingress", "policy", "relay", "scheduler"}
    assert parts == {"__init__.py", *packages}
    subprocess.run(["tar", "-xf", path], cwd=tmp_path, check=True)
    subprocess.run(["sha256sum", "--check", "--strict", "SHA256SUMS"], cwd=tmp_path, check=True)


def test_only_the_two_programs_are_taken_from_a_release(tmp_path):
    path = build_firecracker(release_fleet(tmp_path))
    with tarfile.open(path) as tar:
        modes = {member.name: (member.uid, member.mode) for member in tar}
    assert modes == {"SHA256SUMS": (0, 0o644), "firecracker": (0, 0o755), "jailer": (0, 0o755)}
    assert unpacked(path)["jailer"] == b"jailer"


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ({"sha256": "ab" * 32}, f"release.tgz: wrong checksum.* not {'ab' * 32}"),
        ({"programs": ["firecracker"]}, "holds no .*jailer"),
        ({"version": "1.17.0"}, "correct firecracker.version"),
    ],
)
def test_a_wrong_release_is_refused_and_not_cached(tmp_path, empty_cache, flaw, message):
    with pytest.raises(FleetspecError, match=message):
        build_firecracker(release_fleet(tmp_path, **flaw))
    assert not [path for path in empty_cache.rglob("*") if path.is_file()]


def test_a_release_that_is_no_archive_is_refused(tmp_path):
    page = tmp_path / "page.tgz"
    page.write_text("<html>Sign in</html>")
    with pytest.raises(FleetspecError, match="not a whole tar archive"):
        firecracker.build(tmp_path / "out.tar", "1.16.2", page, cache.sha256(page))


def test_a_download_is_checked_and_made_once():
    sha256 = hashlib.sha256(b"right").hexdigest()
    with serving({"/right": b"right", "/wrong": b"wrong"}) as site:
        with pytest.raises(FleetspecError, match="/wrong: wrong checksum"):
            download.fetch(f"{site.url}/wrong", sha256)
        with pytest.raises(download.UnreachableError, match=r"Not Found.*firecracker\.archive"):
            download.fetch(f"{site.url}/absent", sha256)
        for _ in range(2):
            assert download.fetch(f"{site.url}/right", sha256).read_bytes() == b"right"
    assert site.requests == ["/wrong", "/absent", "/right"]


def test_a_killed_build_leaves_no_entry_and_the_next_clears_up(empty_cache):
    script = """
        import os
        from fleetspec.images import cache
        cache.entry("things", "one", lambda path: (path.write_text("half"), os._exit(9)))
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(script)]).returncode == 9
    entry = cache.entry("things", "one", lambda path: path.write_text("whole"))
    assert entry.read_text() == "whole"
    assert [path for path in empty_cache.rglob("*") if path.is_file()] == [entry]


def test_processes_and_greenlets_that_race_build_once(tmp_path):
    script = """
        from gevent import monkey; monkey.patch_all()
        import gevent
        from fleetspec.images import cache, tools
        def build(path):
            tools.run("sh", "-c", 'echo built >> log; sleep 0.5; echo whole > "$0"', path, doing="")
        jobs = [gevent.spawn(cache.entry, "things", "one", build) for _ in range(3)]
        assert [job.get().read_text() for job in jobs] == ["whole\\n"] * 3
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    racers = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
    assert [racer.wait(60) for racer in racers] == [0, 0]
    assert (tmp_path / "log").read_text() == "built\n"


def test_missing_tools_are_named_with_their_packages(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FleetspecError, match=r"lacks tar2sqfs, zstd.*squashfs-tools-ng zstd"):
        tools.require("tar2sqfs", "zstd")


def test_a_failed_tool_is_quoted():
    with pytest.raises(tools.ToolError, match=r"cannot pack: sh exited with status 3.*\n  no room"):
        tools.run("sh", "-c", "echo no room >&2; exit 3", doing="pack")
