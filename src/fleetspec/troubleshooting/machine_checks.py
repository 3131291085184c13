"""Checks that the operator's machine has what `apply` and the builds need. It contacts nothing."""

import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fleetspec.errors import FleetspecError
from fleetspec.images import apt, bundle, cache, docker_build, tools
from fleetspec.spec import Fleet
from fleetspec.ssh.route import local_user
from fleetspec.troubleshooting.findings import Finding, Level

LEAST_FREE_BYTES = 2**30
AMPLE_FREE_BYTES = 5 * 2**30
SUBORDINATE_IDS = (Path("/etc/subuid"), Path("/etc/subgid"))
APPARMOR_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")

_BUILD_PROGRAMS = ("mmdebstrap", "tar2sqfs", "apt-get", "apt-cache", "apt-config", "dpkg")
_ANSWER_SECONDS = 30


def check(fleet: Fleet | None) -> Iterator[Finding]:
    """Without a fleet, whatever only some fleets need is a warning."""
    images = [fleet.images[name] for name in sorted(fleet.images_in_use)] if fleet else []
    yield _programs("ssh", "warning", "known_hosts and ssh_config need them", "ssh", "ssh-keygen")
    if fleet and fleet.repositories:
        yield _programs("git", "problem", "the fleet's git stores need it", "git")
    else:
        yield _programs("git", "warning", "`diff` and the record of commits need it", "git")
    if prebuilt := os.environ.get(bundle.VARIABLE):
        yield _prebuilt(Path(prebuilt))
    elif obstacle := tools.obstacle(tools.Needs(is_native=True)):
        yield Finding("platform", "warning", f"it cannot build guests: {obstacle}")
    else:
        yield Finding("platform", "ok", "x86-64 Linux")
        yield _programs("build tools", "problem", "every guest needs them", *_BUILD_PROGRAMS)
        yield _pip()
        yield _archive_keys()
        yield _temporary_directory()
        if not fleet or any(image.debian or image.build for image in images):
            yield _namespaces("problem" if any(image.debian for image in images) else "warning")
        if any(image.published for image in images):
            yield _programs("registries", "problem", "images from registries need it", "skopeo")
        if built := [image.name for image in images if image.build]:
            yield _engine(built[0])
    yield _directory("cache", cache.root(), "XDG_CACHE_HOME", "run `fleetspec cache prune`")


def _programs(name: str, level: Level, why: str, *programs: str) -> Finding:
    try:
        tools.require(*programs)
    except FleetspecError as error:
        return Finding(name, level, f"{why}, and {error}")
    return Finding(name, "ok", ", ".join(programs))


def _prebuilt(directory: Path) -> Finding:
    try:
        bundle.Bundle(directory)
    except FleetspecError as error:
        return Finding("artifacts", "problem", f"{bundle.VARIABLE}: {error}")
    return Finding("artifacts", "ok", f"{directory} has them, so nothing is built here")


def _pip() -> Finding:
    if importlib.util.find_spec("pip"):
        return Finding("pip", "ok", "it is installed beside fleetspec")
    text = "the scheduler's libraries are fetched with pip; install it in fleetspec's environment"
    return Finding("pip", "problem", text)


def _archive_keys() -> Finding:
    if os.access(apt.DEBIAN_KEYRING, os.R_OK):
        return Finding("archive keys", "ok", str(apt.DEBIAN_KEYRING))
    remedy = "run: sudo apt-get install debian-archive-keyring"
    text = f"{apt.DEBIAN_KEYRING} is missing, so Debian's packages cannot be verified; {remedy}"
    return Finding("archive keys", "problem", text)


def _namespaces(level: Level) -> Finding:
    name, user = "namespaces", local_user()
    is_root = os.geteuid() == 0
    if not is_root:
        if not (shutil.which("newuidmap") and shutil.which("newgidmap")):
            remedy = "on Debian, run: sudo apt-get install uidmap"
            return Finding(name, level, f"builds without root need newuidmap; {remedy}")
        for file in SUBORDINATE_IDS:
            if not re.search(rf"(?m)^({re.escape(user)}|{os.geteuid()}):", _text_of(file)):
                remedy = f"run `sudo usermod --add-subuids R --add-subgids R {user}`"
                advice = "where R is a free range such as 200000-265535"
                return Finding(name, level, f"{file} gives {user} no ids; {remedy}, {advice}")
    options = ("--mount",) if is_root else ("--user", "--map-root-user", "--mount")
    if is_root:
        remedy = "in a container, add the capability SYS_ADMIN"
    elif _text_of(APPARMOR_RESTRICTION).strip() == "1":
        remedy = f"allow them with `sudo sysctl kernel.{APPARMOR_RESTRICTION.name}=0`, or use sudo"
    else:
        remedy = "raise the sysctl user.max_user_namespaces, or use sudo"
    try:
        doing = "make the namespaces in which images are built"
        tools.run("unshare", *options, "true", doing=doing, remedy=remedy, timeout=_ANSWER_SECONDS)
    except FleetspecError as error:
        return Finding(name, level, str(error))
    return Finding(name, "ok", f"{user} can build images")


def _engine(image: str) -> Finding:
    name = "container engine"
    try:
        program = docker_build.choose_engine(image)
        remedy = f"fix that, or name another engine in {docker_build.ENGINE_VARIABLE}"
        tools.run(program, "info", doing=f"use {program}", remedy=remedy, timeout=_ANSWER_SECONDS)
    except FleetspecError as error:
        return Finding(name, "problem", str(error))
    return Finding(name, "ok", program)


def _temporary_directory() -> Finding:
    path = Path(os.environ.get("TMPDIR") or tempfile.gettempdir())
    return _directory("temporary files", path, "TMPDIR", "free some")


def _directory(name: str, path: Path, variable: str, to_free_space: str) -> Finding:
    """Builds unpack whole systems in these directories, and run programs from them."""
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
    volume, elsewhere = os.statvfs(nearest), f"set {variable} to another directory"
    free = volume.f_bavail * volume.f_frsize
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        text = f"{local_user()} cannot create files in {nearest}; fix that, or {elsewhere}"
        return Finding(name, "problem", text)
    if volume.f_flag & getattr(os, "ST_NOEXEC", 0):
        text = f"{path} is mounted noexec, and builds run programs there; {elsewhere}"
        return Finding(name, "problem", text)
    text = f"{path} has {free / 2**30:.1f} GiB free"
    if free >= AMPLE_FREE_BYTES:
        return Finding(name, "ok", text)
    level: Level = "problem" if free < LEAST_FREE_BYTES else "warning"
    wanted = f"builds can need {AMPLE_FREE_BYTES >> 30} GiB"
    return Finding(name, level, f"{text}, and {wanted}; {to_free_space}, or {elsewhere}")


def _text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
