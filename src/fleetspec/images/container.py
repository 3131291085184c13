"""An agent's image made from a container image."""

import contextlib
import json
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.host import fingerprint
from fleetspec.errors import FleetspecError
from fleetspec.images import archive, extraction, layers, oci_archive, registry, squashfs, tools
from fleetspec.images.extraction import ImageError
from fleetspec.images.manifests import Contents, HealthCheck, Process
from fleetspec.spec.fleet import Image
from fleetspec.spec.oci import Archived, Published

MAX_LAYERS = 256
# Raising this renames every container image, which restarts their agents.
_RECIPE = 1
_SETTINGS_FORMAT = 1
_HEALTH_CHECK_SECONDS = 30  # Docker's default
_GUEST_MOUNTS = ("dev", "proc", "run", "sys")
# Linux's numbers, from 1. The machine that builds an image may number its own differently.
_SIGNALS = (
    *("HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2"),
    *("PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG"),
    *("XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS"),
)
_REAL_TIME_SIGNALS = {"RTMIN": 34, "RTMAX": 64}


def name(image: Image, pin: str) -> str:
    """Without a pin, the name is a placeholder for offline commands, and is never built."""
    assert image.oci
    if not pin:
        return f"image-{fingerprint(('oci', image.oci.reference))}"
    # Only a build sees whether the image has a command, so relying on that needs its own build.
    return f"image-{fingerprint(('oci', _RECIPE, pin, bool(image.command)))}"


def look_up(image: Image, source: Archived | Published) -> str:
    with naming(image, source.reference):
        if isinstance(source, Archived):
            return oci_archive.look_up(source)
        return registry.look_up(source)


def build(target: Path, image: Image, pin: str) -> None:
    source, scratch = image.oci, target.parent
    assert source and pin
    fetched = (
        oci_archive.fetched(source, pin, scratch)
        if isinstance(source, Archived)
        else registry.fetched(source, pin, scratch)
    )
    with naming(image, source.reference):
        convert(target, image, fetched)


def convert(
    target: Path,
    image: Image,
    fetched: contextlib.AbstractContextManager[Contents],
    check: Callable[[Path], None] = lambda _: None,
) -> None:
    """Write the artifact of a container image. `check` is given each layer, as a tar."""
    tools.require("tar2sqfs")
    flat, drive = target.parent / "flat.tar", target.parent / layout.IMAGE_DRIVE
    with fetched as contents:
        settings = _settings(contents.config.config or Process(), image)
        tars = _expand(contents, target.parent / "layers")
    layers.flatten(flat, tars, {layout.IMAGE_SETTINGS: archive.File(settings)})
    for tar in tars:
        check(tar)
        tar.unlink()
    squashfs.pack(drive, flat)
    archive.write_artifact(target, {layout.IMAGE_DRIVE: archive.File(drive)})


def _settings(process: Process, image: Image) -> bytes:
    # `ENTRYPOINT [""]` is how a Dockerfile clears the one that it inherits.
    entrypoint = [] if process.entrypoint == [""] else process.entrypoint or []
    command = [*entrypoint, *(process.cmd or ())]
    if not command and not image.command:
        raise ImageError("it has no ENTRYPOINT or CMD; give the image a `command` in the spec")
    variables = (entry.partition("=") for entry in process.env or ())
    settings = {
        "format": _SETTINGS_FORMAT,
        "command": command,
        "env": {key: value for key, equals, value in variables if key and equals},
        "workdir": posixpath.join("/", process.working_dir or ""),
        "user": process.user or "",
        "volumes": _volumes(process),
        "stop_signal": _signal_number(process.stop_signal or "SIGTERM"),
        "exposed": _exposed(process),
        "health_check": _health_check(process.healthcheck or HealthCheck()),
    }
    return json.dumps(settings).encode() + b"\n"


def _exposed(process: Process) -> list[int]:
    ports = (re.fullmatch(r"([0-9]{1,5})(?:/tcp)?", port) for port in process.exposed_ports or ())
    return sorted(int(port[1]) for port in ports if port and 0 < int(port[1]) < 2**16)


def _health_check(check: HealthCheck) -> dict[str, object] | None:
    kind, *words = check.test or ["NONE"]
    if kind not in ("CMD", "CMD-SHELL") or not words:
        return None
    command = words if kind == "CMD" else ["/bin/sh", "-c", *words]
    return {"command": command, "timeout": max(0, check.timeout) / 1e9 or _HEALTH_CHECK_SECONDS}


def _volumes(process: Process) -> list[str]:
    """Return the volumes that are on the guest's disk. Those under its own mounts are in memory."""
    paths = {posixpath.normpath("/" + path.lstrip("/")) for path in process.volumes or ()}
    return sorted(path for path in paths if path.split("/")[1] not in ("", *_GUEST_MOUNTS))


def _signal_number(written: str) -> int:
    name, number = written.upper().removeprefix("SIG"), 0
    if name in _SIGNALS:
        number = _SIGNALS.index(name) + 1
    elif match := re.fullmatch(r"(RTMIN|RTMAX)([+-][0-9]{1,2})?", name):
        number = _REAL_TIME_SIGNALS[match[1]] + int(match[2] or 0)
    elif re.fullmatch(r"[0-9]{1,2}", name):
        number = int(name)
    if not 1 <= number <= _REAL_TIME_SIGNALS["RTMAX"]:
        raise ImageError(
            f"its STOPSIGNAL {extraction.quoted(written)} is not a signal; "
            "build it with one such as SIGTERM"
        )
    return number


def _expand(contents: Contents, directory: Path) -> list[Path]:
    """Decompress each layer, and check it against its digest in the configuration."""
    digests = contents.config.rootfs.diff_ids or []
    if len(digests) != len(contents.layers):
        raise ImageError("its manifest and its configuration list other layers; build it again")
    if len(digests) > MAX_LAYERS:
        raise ImageError(f"it has more than {MAX_LAYERS} layers; build it with fewer")
    directory.mkdir()
    tars, room = [], extraction.MAX_BYTES
    for number, (opener, digest) in enumerate(zip(contents.layers, digests, strict=True), start=1):
        tars.append(directory / f"{number}.tar")
        found = None
        with contextlib.suppress(*extraction.DAMAGE), opener() as layer:
            found = extraction.expand(layer, tars[-1], room)
        if found != digest:
            raise ImageError(f"layer {number} does not match its digest; get the image again")
        room -= tars[-1].stat().st_size
    return tars


@contextlib.contextmanager
def naming(image: Image, source: str) -> Iterator[None]:
    """Put the image's name and its source before the message of an ImageError."""
    try:
        yield
    except ImageError as error:
        raise FleetspecError(f"images.{image.name}: {source}: {error}") from None
