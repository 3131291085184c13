"""Dockerfiles, built by real engines from a base image in a registry on loopback."""

import json
import os
import shutil

import pytest

from fleetspec import images
from fleetspec.contract import layout
from fleetspec.errors import FleetspecError
from tests.support import docker, oci, releases
from tests.support.image_fleets import Fleet
from tests.support.specs import document, write

SECRET = "planted-build-secret"
DOCKERFILE = """\
FROM BASE AS tools
COPY dependencies /
RUN --mount=type=secret,id=TOKEN \\
    (wc -c < /run/secrets/TOKEN; cat /proc/sys/kernel/random/uuid) > /installed
FROM BASE
COPY --from=tools /installed /
COPY . /app/
EXPOSE 8000 53/udp
HEALTHCHECK --timeout=5s CMD test -e /installed
CMD ["serve"]
"""
ENGINES = [
    "buildah",
    *(pytest.param(name, marks=pytest.mark.full) for name in ("podman", "docker")),
]


@pytest.fixture(scope="module")
def registry():
    with oci.registry() as running:
        yield running


@pytest.fixture(scope="module")
def docker_daemon():
    with docker.daemon() as variables:
        yield variables


class Project(Fleet):
    def __init__(self, directory, base):
        super().__init__(directory)
        self.base = base
        login = {"username": oci.USER, "password": {"file": "password"}}
        secrets = {"TOKEN": {"env": "BUILD_TOKEN"}}
        image = {"build": ".", "registry": login, "build_secrets": secrets}
        write(directory, document(images={"web": image}))
        self.write(Dockerfile=DOCKERFILE, dependencies="one", code="one", password=oci.PASSWORD)

    def write(self, **files):
        for name, content in files.items():
            write(self.directory, content.replace("BASE", self.base), name)


@pytest.fixture(params=ENGINES)
def project(request, tmp_path, registry, monkeypatch, empty_cache):
    settings = tmp_path / "storage.conf"
    places = f'graphroot = "{tmp_path}/graph"\nrunroot = "/run/fleetspec-test-{os.getpid()}"'
    settings.write_text(f'[storage]\ndriver = "vfs"\n{places}\n')
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(settings))
    monkeypatch.setenv("FLEETSPEC_BUILD_ENGINE", request.param)
    if request.param == "docker":
        for name, value in request.getfixturevalue("docker_daemon").items():
            monkeypatch.setenv(name, value)
    monkeypatch.setenv("BUILD_TOKEN", SECRET)
    monkeypatch.setattr(images.packages, "resolve", lambda *_: {})  # The guest is not built here.
    yield Project(tmp_path / "fleet", releases.push_base(registry, oci.entry("base", b"1")))
    shutil.rmtree(f"/run/fleetspec-test-{os.getpid()}", ignore_errors=True)


def test_a_change_of_code_installs_nothing_again_and_diff_names_it(project, tmp_path):
    project.lock()
    installed = project.built("installed")
    assert installed.startswith(f"{len(SECRET)}\n")
    settings = json.loads(project.built(layout.IMAGE_SETTINGS))
    check = {"command": ["/bin/sh", "-c", "test -e /installed"], "timeout": 5}
    assert (settings["exposed"], settings["health_check"]) == ([8000], check)
    shutil.copytree(project.directory, tmp_path / "before")

    project.write(code="two")
    assert (project.built("app/code"), project.built("installed")) == ("two", installed)
    assert "web: changed code" in project.run("diff", "--against", tmp_path / "before").stdout
    project.write(dependencies="two")
    assert project.built("installed") != installed


def test_a_base_whose_tag_moves_changes_nothing_until_the_lock_is_updated(project, registry):
    first = project.lock()
    assert f"{project.base}@sha256:" in first
    releases.push_base(registry, oci.entry("base", b"2"))
    assert (project.lock(), project.built("base")) == (first, "1")
    project.lock("--update", "web")
    assert project.built("base") == "2"


def test_a_failing_step_is_shown_with_its_own_output_and_no_secret(project):
    failing = "RUN --mount=type=secret,id=TOKEN cat /run/secrets/TOKEN; echo \\ is wrong; exit 7"
    project.write(Dockerfile=f"FROM BASE\nRUN echo earlier' 'step\n{failing}\nCMD x")
    with pytest.raises(FleetspecError, match=r"(?s)web: Dockerfile: RUN --mount.*is wrong") as said:
        project.built()
    assert "[secret] is wrong" in str(said.value)
    assert "earlier step" not in str(said.value)


def test_a_secret_in_any_layer_fails_the_build_and_leaves_the_engines_cache(project, tmp_path):
    leak = "RUN --mount=type=secret,id=TOKEN cat /run/secrets/TOKEN > /netrc"
    project.write(Dockerfile=f"FROM BASE\n{leak}\nRUN rm /netrc\nCMD x")
    with pytest.raises(FleetspecError, match="wrote the secret TOKEN into '/netrc'"):
        project.built()
    assert list(tmp_path.rglob("netrc")) == []


@pytest.mark.parametrize("file", [".dockerignore", ".containerignore", "Dockerfile.dockerignore"])
def test_each_kind_of_ignore_file_keeps_a_file_out(project, file):
    listing = "FROM BASE\nCOPY . /app/\nRUN ls /app > /listed\nCMD x"
    project.write(Dockerfile=listing, private="", **{file: "private"})
    assert {"code", "private", "password"} & set(project.built("listed").split()) == {"code"}
