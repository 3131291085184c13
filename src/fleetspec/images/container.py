"""An agent's image made from a container image."""

import contextlib
import json
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.host import fingerprint
from fleetspec.errors import FleetspecError
from fleetspec.images import archive, extraction, layers, oci_archive, registry, squashfs, tools
from fleetspec.images.extraction import ImageError
from fleetspec.images.manifests import Contents, Process
from fleetspec.spec.fleet import Image
from fleetspec.spec.oci import Archived

MAX_LAYERS = 256
# Raising this renames every container image, which restarts their agents.
_RECIPE = 1
_SETTINGS_FORMAT = 1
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


def look_up(image: Image) -> str:
    assert image.oci
    with _naming(image):
        if isinstance(image.oci, Archived):
            return oci_archive.look_up(image.oci)
        return registry.look_up(image.oci)


def build(target: Path, image: Image, pin: str) -> None:
    source, scratch = image.oci, target.parent
    assert source and pin
    tools.require("tar2sqfs")
    flat, drive, expanded = scratch / "flat.tar", scratch / layout.IMAGE_DRIVE, scratch / "layers"
    fetched = (
        oci_archive.fetched(source, pin, scratch)
        if isinstance(source, Archived)
        else registry.fetched(source, pin, scratch)
    )
    with _naming(image):
        with fetched as contents:
            settings = _settings(contents.config.config or Process(), image)
            tars = _expand(contents, expanded)
        layers.flatten(flat, tars, {layout.IMAGE_SETTINGS: archive.File(settings)})
    for tar in tars:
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
    }
    return json.dumps(settings).encode() + b"\n"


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
def _naming(image: Image) -> Iterator[None]:
    assert image.oci
    try:
        yield
    except ImageError as error:
        raise FleetspecError(f"images.{image.name}: {image.oci.reference}: {error}") from None
