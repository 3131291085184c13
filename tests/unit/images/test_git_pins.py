"""A `git` store's commit: pinned in the lock, and built into an artifact."""

import base64
import io
import subprocess
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from fleetspec import images, spec
from fleetspec.errors import FleetspecError
from fleetspec.images import prompts
from fleetspec.placement.lockfile import read_lock
from fleetspec.spec.git import commit_of, git_key
from tests.support.git import Origin
from tests.support.specs import document, run, tree, write

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def origin(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return Origin(tmp_path / "sales")


@pytest.fixture
def fleet(tmp_path):
    def using(url, **keys):
        group = dict.fromkeys(("memory", "vector_index", "tools", "models"), "none")
        group["prompts"] = {"type": "git", "url": url, **keys}
        content = document({"clerk": {"consistency_group": "g"}}, consistency_groups={"g": group})
        return write(tmp_path / "fleet", content)

    return using


def delivered(directory, *options):
    """After `lock`: the commit, and the files that a guest would get."""
    result = run("lock", "-f", directory, *options)
    assert result.returncode == 0, result.stderr
    fleet = spec.load(directory)
    pins = images.pins.held(fleet, read_lock(fleet).inputs)
    (store,) = fleet.tenants["sales"].agents["clerk"].consistency_group.prompts
    name = images.artifact_names(fleet, pins)[1][git_key(store, "sales")]
    with tarfile.open(images.build(fleet, name, pins=pins)) as artifact:
        assert artifact.extractfile("commit").read().decode() == f"{commit_of(name)}\n"
        packed = io.BytesIO(artifact.extractfile("prompts.tar.gz").read())
    with tarfile.open(fileobj=packed, mode="r:gz") as tar:
        return commit_of(name), {m.name: tar.extractfile(m).read() for m in tar if not m.isdir()}


def test_a_moved_branch_changes_nothing_until_it_is_updated(origin, fleet, tmp_path):
    directory = fleet(f"file://{tmp_path}/{{tenant}}", ref="main")
    assert run("lock", "-f", directory, "--locked").returncode == 2
    run("lock", "-f", directory)
    assert f" {origin.url}:main@{origin.first}\n" in (directory / "fleet.lock").read_text()
    (origin.directory / "link").symlink_to("a b/c")
    files = {"a b/c": b"two\r\n", ".gitattributes": b"* export-ignore\n", "system.md": b""}
    second = origin.commit(files)
    assert delivered(directory) == (origin.first, {"system.md": b"one"})
    assert delivered(directory, "--update", "g") == (second, files | {"link": b"two\r\n"})
    origin.directory.rename(tmp_path / "gone")
    assert delivered(directory, "--locked")[0] == second


def test_a_ref_is_head_a_branch_a_tag_or_a_commit(origin, fleet):
    origin.git("tag", "-a", "-m", "Release", "v-sales")
    origin.git("branch", "old/main")
    second = origin.commit({"system.md": "two"})
    expected = {"main": second, "v-{tenant}": origin.first, origin.first: origin.first}
    assert {ref: delivered(fleet(origin.url, ref=ref))[0] for ref in expected} == expected
    assert delivered(fleet(origin.url))[0] == second


def test_a_url_or_a_ref_is_never_an_option_or_a_command(origin, fleet, tmp_path, monkeypatch):
    touch = f"touch {tmp_path}/ran"
    for ref in (f"--upload-pack={touch}", "*", origin.first[:8]):
        assert "no such branch or tag" in run("lock", "-f", fleet(origin.url, ref=ref)).stderr
    for url in (f"--upload-pack={touch}", f"ext::{touch}"):
        monkeypatch.setenv("URL", url)
        assert "git cannot read it" in run("lock", "-f", fleet({"env": "URL"})).stderr
    assert not (tmp_path / "ran").exists()


def test_a_secret_url_logs_in_and_is_kept_nowhere(origin, fleet, tmp_path, monkeypatch):
    command_lines = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            command_lines.append(subprocess.check_output(["ps", "-eww", "-o", "args"], text=True))
            if (
                self.headers["Authorization"]
                == f"Basic {base64.b64encode(b'me:gitkey/1').decode()}"
            ):
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            return self.end_headers()

    write(tmp_path, "[credential]\nhelper = store\n", ".gitconfig")
    origin.git("update-server-info")
    directory = fleet({"env": "URL_{tenant}"})
    assert run("validate", "-f", directory).returncode == 0
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=origin.directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("URL_sales", f"http://me:gitkey@127.0.0.1:{server.server_port}/.git")
        refused = run("lock", "-f", directory).stderr
        monkeypatch.setenv("URL_sales", f"http://me:gitkey%2F1@127.0.0.1:{server.server_port}/.git")
        found = delivered(directory)
        server.shutdown()
    assert found == (origin.first, {"system.md": b"one"})
    assert "consistency_groups.g: env URL_sales:HEAD: git cannot read it" in refused
    helpers = [
        line for each in command_lines for line in each.splitlines() if "remote-http" in line
    ]
    assert helpers and "me:gitkey" not in repr((refused, helpers, tree(tmp_path)))


def test_a_tree_that_a_guest_could_not_take_is_refused(origin, fleet, monkeypatch):
    def refused(message):
        with pytest.raises(FleetspecError, match=message):
            delivered(fleet(origin.url), "--update")

    (origin.directory / "link").symlink_to("../outside")
    origin.commit({})
    refused("the link 'link' leaves the tree")
    origin.git("update-index", "--add", "--cacheinfo", f"160000,{origin.first},other")
    origin.git("commit", "-q", "-m", "Add a submodule")
    refused("'other' is a submodule")
    monkeypatch.setattr(prompts, "MAX_BYTES", 2)
    refused("a repository or a branch of their own")


def test_a_commit_that_is_gone_is_named(origin, fleet):
    with pytest.raises(FleetspecError, match=f"has no commit {'a' * 40}; push"):
        delivered(fleet(origin.url, ref="a" * 40))
