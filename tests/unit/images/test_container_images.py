"""Container images, from Debian's registry on loopback, through the lock."""

import base64
import json
import os
import subprocess
from types import SimpleNamespace

import pytest

from fleetspec import images, spec
from fleetspec.contract import layout
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.images import container, extraction
from fleetspec.images import registry as registries
from fleetspec.images.extraction import ImageError
from fleetspec.spec.oci import Published
from tests.support import oci
from tests.support.image_fleets import Fleet, versioned
from tests.support.oci import Layout, entry, tar_of
from tests.support.specs import clerk, document, load, problems, tree, write

pytestmark = pytest.mark.usefixtures("empty_cache")
LOGIN = {"username": oci.USER, "password": {"env": "REGISTRY_PASSWORD"}}


@pytest.fixture(scope="module")
def registry():
    with oci.registry() as running:
        running.app = running.push("app:1", versioned("1"))
        yield running


@pytest.fixture(autouse=True)
def operator(tmp_path, monkeypatch):
    """Has the password in a variable, and is logged in nowhere."""
    monkeypatch.setenv("REGISTRY_PASSWORD", oci.PASSWORD)
    for name in ("HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "DOCKER_CONFIG", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("REGISTRY_AUTH_FILE", raising=False)


@pytest.fixture
def fleet(tmp_path):
    return Fleet(tmp_path / "fleet")


def test_a_moved_tag_changes_nothing_until_it_is_updated(registry, fleet, tmp_path):
    reference = registry.push("team/moving:latest", versioned("1"))
    other = {"other": {"oci": reference, "registry": LOGIN}}
    first = fleet.uses(reference, other, registry=LOGIN).lock()
    assert f"input oci/web {reference}@sha256:" in first
    old = Fleet(tmp_path / "old").uses(reference, other, registry=LOGIN).directory
    write(old, first, "fleet.lock")

    registry.push("team/moving:latest", versioned("2"))
    assert (fleet.lock(), fleet.built()) == (first, "1")
    changed = set(fleet.lock("--update", "web").splitlines()) - set(first.splitlines())
    assert sorted(line.split()[1] for line in changed) == ["image/web", "oci/web"]
    assert fleet.built() == "2"
    review = fleet.run("diff", "--against", old).stdout
    assert "1 instance restarted" in review
    assert f"oci/web: {reference}@sha256:" in review
    assert set(fleet.lock("--update").splitlines()) & set(first.splitlines()) == {
        line for line in first.splitlines() if "/web " not in line and "/other " not in line
    }


def test_only_lock_plan_and_apply_resolve_and_locked_forbids_it(registry, fleet, monkeypatch):
    pinned = fleet.uses(registry.app, registry=LOGIN).lock()
    old = write(fleet.directory.parent / "old", (fleet.directory / "fleet.yaml").read_text())
    write(old, pinned, "fleet.lock")
    monkeypatch.delenv("REGISTRY_PASSWORD")
    before = registry.requests()
    assert fleet.lock("--locked") == fleet.lock() == pinned
    assert fleet.intent(locked=True).lock == fleet.intent().lock

    fleet.uses(f"{registry.address}/app:2", registry=LOGIN)
    assert fleet.run("validate").returncode == fleet.run("render", "--out", old).returncode == 0
    review = fleet.run("diff", "--against", old).stdout
    assert "1 instance restarted" in review and "fleet.lock is out of date" in review
    assert fleet.run("lock", "--locked").returncode == 2
    with pytest.raises(UsageError, match=r"out of date \(image/web, oci/web\)"):
        fleet.intent(locked=True)
    assert registry.requests() == before > 0
    with pytest.raises(FleetspecError, match="REGISTRY_PASSWORD is not set"):
        fleet.intent()


def test_a_lock_from_before_pins_is_out_of_date_and_keeps_its_placement(registry, fleet):
    pinned = fleet.uses(registry.app, registry=LOGIN).lock()
    stand_in = images.artifact_names(spec.load(fleet.directory))[1]["web"]
    lines = [line for line in pinned.splitlines() if "/web " not in line]
    write(fleet.directory, "\n".join([*lines, f"input image/web {stand_in}"]), "fleet.lock")
    assert "out of date (oci/web)" in fleet.run("lock", "--locked").stderr
    assert fleet.lock() == pinned


def test_a_digest_in_the_spec_is_the_pin(registry, fleet):
    digest = fleet.uses(registry.app, registry=LOGIN).intent().lock.inputs["oci/web"].split("@")[1]
    by_tag, before = fleet.intent().desired, registry.requests()
    fleet.uses(f"docker://{registry.address}/app:gone@{digest}", registry=LOGIN).lock("--update")
    assert (registry.requests(), fleet.intent().desired) == (before, by_tag)
    assert fleet.built() == "1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["web"], "give --update"),
        (["--update", "wbe"], "did you mean `web`"),
        (["--update", "--locked"], "give one of them"),
    ],
)
def test_a_wrong_update_is_refused(fleet, arguments, message):
    result = fleet.saved(versioned("1")).run("lock", *arguments)
    assert (result.returncode, message in result.stderr) == (2, True)


def test_the_password_is_in_no_command_line_file_or_error(registry, fleet, tmp_path, monkeypatch):
    commands, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda c, **k: commands.append(c) or popen(c, **k))
    assert fleet.uses(registry.app, registry=LOGIN).built() == "1"
    error = fleet.uses(f"{registry.address}/app:absent", registry=LOGIN).refusal()
    assert "check the name and the tag" in error
    seen = repr((commands, error, tree(tmp_path)))
    encoded = base64.b64encode(f"{oci.USER}:{oci.PASSWORD}".encode()).decode()
    assert "skopeo" in seen and "planted" not in seen and encoded not in seen
    monkeypatch.setenv("REGISTRY_PASSWORD", "planted-wrong")
    error = fleet.uses(registry.app, registry=LOGIN).refusal()
    assert "`registry.password`" in error and "planted" not in error


def test_a_mac_logs_in_without_a_file_in_memory(registry, fleet, monkeypatch):
    monkeypatch.setattr(registries, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.delattr(os, "memfd_create")
    assert "input oci/web " in fleet.uses(registry.app, registry=LOGIN).lock()


@pytest.mark.parametrize("place", ["config.json", "containers/auth.json"])
def test_a_login_of_docker_or_podman_serves(registry, fleet, tmp_path, place):
    assert "log in with docker or podman" in fleet.uses(registry.app).refusal()
    write(tmp_path, registry.logins.read_bytes(), place)
    assert fleet.built() == "1"


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """Installs a credential helper that runs the given shell commands."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(name, commands):
        write(tmp_path, f"#!/bin/sh\n{commands}\n", f"docker-credential-{name}")
        (tmp_path / f"docker-credential-{name}").chmod(0o755)

    return install


def answering(registry, password=oci.PASSWORD):
    answer = json.dumps({"Username": oci.USER, "Secret": password})
    return f'[ "$1 $(cat)" = "get {registry.address}" ] && cat <<\'END\'\n{answer}\nEND'


@pytest.mark.parametrize("listed", ["no auths", "nothing", "another", "this", "its own helper"])
def test_dockers_store_is_asked_whatever_auths_lists(registry, fleet, tmp_path, helper, listed):
    settings = {
        "no auths": {},
        "nothing": {"auths": {}, "credHelpers": None},
        "another": {"auths": {"localhost": {}}},
        "this": {"auths": {registry.address: {}}},
        "its own helper": {"credsStore": "wrong", "credHelpers": {registry.address: "ours"}},
    }[listed]
    write(tmp_path, {"credsStore": "ours", **settings}, "config.json")
    helper("ours", answering(registry))
    helper("wrong", answering(registry, "wrong"))
    assert fleet.uses(registry.app).built() == "1"


@pytest.mark.parametrize(
    ("commands", "cause"),
    [
        (None, "cannot be run (No such file or directory)"),
        ("echo credentials not found in native keychain; exit 1", "says: credentials not found"),
        ("echo the session has expired >&2; exit 1", "says: the session has expired"),
        ("echo planted-secret", "gave no user name and password"),
        ("""echo '{"Username": "", "Secret": ""}'""", "gave no user name and password"),
    ],
)
def test_a_store_that_gives_no_login_is_named_only_if_one_is_needed(
    registry, fleet, tmp_path, helper, commands, cause
):
    write(tmp_path, {"credsStore": "ours"}, "config.json")
    if commands:
        helper("ours", commands)
    error = fleet.uses(registry.app).refusal()
    assert f"docker-credential-ours {cause}" in error and "planted" not in error
    write(tmp_path, registry.logins.read_bytes(), "containers/auth.json")
    assert fleet.built() == "1"


def test_a_private_authority_is_trusted_and_no_other(registry, fleet):
    for name in ("ours", "theirs"):
        request = f"req -x509 -newkey ed25519 -nodes -keyout {name}.key -out {name}.pem"
        request += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(["openssl", *request.split()], cwd=fleet.directory, check=True)
    with oci.registry(tls=(fleet.directory / "ours.pem", fleet.directory / "ours.key")) as private:
        reference = private.push("app:1", versioned("tls"))
        assert "x509" in fleet.uses(reference, registry=LOGIN | {"ca": "theirs.pem"}).refusal()
        assert "cannot read" in fleet.uses(reference, registry=LOGIN | {"ca": "absent"}).refusal()
        assert fleet.uses(reference, registry=LOGIN | {"ca": "ours.pem"}).built() == "tls"
    plain = fleet.uses(registry.app, registry=LOGIN | {"ca": "ours.pem"})
    assert "allow plain HTTP with `registry.insecure`" in plain.refusal()


def test_plain_http_needs_loopback_or_consent():
    for name in ("localhost/a", "localhost:5000/a:1", "127.0.0.2:5000/a", "docker://127.0.0.1/a"):
        assert not registries.verifies_tls(Published(name))
    for name in ("localhost", "localhost:1", "localhost.example/a", "127.0.0.1.example/a", "a/b"):
        assert registries.verifies_tls(Published(name))
        assert not registries.verifies_tls(Published(name, insecure=True))


def several_platforms(*architectures):
    both = Layout()
    each = [
        both.image(tar_of(entry("version", arch.encode())), arch=arch, Cmd=["serve"])
        for arch in architectures
    ]
    return both.archive(both.index(*each))


@pytest.mark.parametrize("source", ["oci", "v2s2", "archive"])
def test_an_index_gives_amd64_and_another_architecture_is_refused(registry, fleet, source):
    def using(content):
        if source == "archive":
            return fleet.saved(content)
        reference = registry.push(f"platforms:{source}", content, "--format", source)
        return fleet.uses(reference, registry=LOGIN)

    assert using(several_platforms("arm64", "amd64")).built() == "amd64"
    for content in (several_platforms("arm64"), versioned("1", arch="arm64")):
        assert "is for 'linux/arm64', and hosts run linux/amd64" in using(content).refusal()


def test_the_drive_says_how_to_run_the_image(registry, fleet):
    process = {"Entrypoint": ["run"], "Cmd": ["a b"], "Env": ["A=b=c", "EMPTY=", "UNSET"]}
    volumes = {"/state/": {}, "srv/../srv/db": {}, "/run/lock": {}, "/": {}}
    process |= {"Volumes": volumes, "StopSignal": "SIGQUIT"}
    process |= {"ExposedPorts": {"443/tcp": {}, "80": {}, "53/udp": {}}}
    process |= {"Healthcheck": {"Test": ["CMD", "probe", "a b"]}}
    content = versioned("1", compression="zstd", User="app:9", WorkingDir="srv", **process)
    fleet.uses(registry.push("process:1", content), registry=LOGIN)
    assert json.loads(fleet.built(layout.IMAGE_SETTINGS)) == {
        "format": 1,
        "command": ["run", "a b"],
        "env": {"A": "b=c", "EMPTY": ""},
        "workdir": "/srv",
        "user": "app:9",
        "volumes": ["/srv/db", "/state"],
        "stop_signal": 3,
        "exposed": [80, 443],
        "health_check": {"command": ["probe", "a b"], "timeout": 30},
    }
    boot = fleet.intent().desired["alpha"].agents["sales/clerk"].boot
    assert (boot.command, boot.workdir, boot.env) == ((), "", {})


@pytest.mark.parametrize(
    ("written", "number"), [("int", 2), ("SIGWINCH", 28), ("9", 9), ("SIGRTMIN+3", 37)]
)
def test_a_stop_signal_is_read_as_a_name_or_a_number(written, number):
    assert container._signal_number(written) == number


@pytest.mark.parametrize("written", ["SIGSTOPP", "0", "65", "RTMAX+1"])
def test_an_unknown_stop_signal_is_refused(written):
    with pytest.raises(ImageError, match="is not a signal; build it with"):
        container._signal_number(written)


def test_an_image_needs_a_command_from_one_side(fleet):
    fleet.saved(versioned("1", Cmd=None, Entrypoint=[""]))
    assert fleet.uses("./my app.tar", command=["serve"]).built() == "1"
    with pytest.raises(FleetspecError, match=r"images\.web: .*no ENTRYPOINT or CMD; give"):
        fleet.uses("./my app.tar").built()


def test_an_image_over_the_limit_is_refused_before_it_is_fetched(registry, fleet, monkeypatch):
    monkeypatch.setattr(extraction, "MAX_BYTES", 10)
    assert "make the image smaller" in fleet.uses(registry.app, registry=LOGIN).refusal()


def test_a_registry_that_serves_other_bytes_is_found_out(registry, fleet):
    fleet.uses(registry.push("damaged:1", versioned("damaged")), registry=LOGIN).lock()
    layer = oci.digest_of(oci.compressed(tar_of(entry("version", b"damaged")), "gzip"))
    (blob,) = registry.home.glob(f"data/**/blobs/**/{layer[7:]}/data")
    blob.write_bytes(blob.read_bytes()[::-1])
    with pytest.raises(FleetspecError, match=r"(?i)digest did not match"):
        fleet.built()


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ({"oci": "me:hunter2@localhost/a"}, "not a valid image reference"),
        ({"oci": "a", "registry": {"username": "me", "password": "hunter2"}}, "never hold one"),
        ({"oci": "a", "registry": {"username": "me"}}, "give both or neither"),
        ({"oci": "a", "registry": {"ca": "a.pem", "insecure": True}}, "keep one"),
        ({"oci": "./a.tar", "registry": LOGIN}, "remove `registry`"),
        ({"debian": {}, "command": ["a"], "registry": LOGIN}, "uses no `registry`"),
    ],
)
def test_a_key_that_cannot_be_carried_out_is_refused(image, message):
    [(_, found)] = problems(document(images={"web": image}))
    assert message in found and "hunter2" not in found


def test_what_the_spec_says_overrides_the_image():
    content = document(images={"web": {"oci": "a", "workdir": "/", "env": {"A": "b"}}})
    assert (load(content).images["web"].workdir, dict(clerk(content).env)) == ("/", {"A": "b"})
    assert load(document()).images["web"].workdir == "/"
