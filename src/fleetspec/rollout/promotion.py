"""Promotes images: finds those that another fleet has proven, and fetches them by digest."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fleetspec import spec
from fleetspec.contract import layout
from fleetspec.engine import observation
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.images import archive, cache, promoted
from fleetspec.placement import lockfile
from fleetspec.planning.observed import Observed
from fleetspec.spec import Fleet, Host
from fleetspec.ssh.connection import Connection
from fleetspec.ssh.errors import HostError, printable

_SECONDS = 4 * 3600
_SEND = (
    f'cd "$1" && found=$(grep -lx "$2  {layout.IMAGE_DRIVE}" image-*/{layout.CHECKSUMS}'
    f' | head -n 1) && [ "$found" ] && exec cat "${{found%/*}}/{layout.IMAGE_DRIVE}"'
)

Say = Callable[[str], None]


@dataclass(frozen=True)
class Proof:
    artifact: str  # its name in the other fleet
    digest: str
    host: Host


def source_of(fleet: Fleet) -> Fleet:
    if fleet.promote_from is None:
        raise UsageError(f"{fleet.name} builds its own images; add `promote_from: ../staging`")
    source = spec.load(fleet.promote_from)
    if source.directory == fleet.directory:
        raise UsageError(
            f"{fleet.position('promote_from')}: this is the fleet itself; name another"
        )
    return source


def prove(source: Fleet, images: Collection[str], say: Say) -> dict[str, Proof]:
    """Raise unless each image is what the source's hosts run, past their health check and soak."""
    lock = lockfile.read_lock(source)
    artifacts = {name: lock.inputs.get(f"image/{name}", "") if lock else "" for name in images}
    if unused := sorted(set(images) - source.images_in_use):
        raise UsageError(
            f"no agent of {source.name} runs the image {unused[0]}; try it there first"
        )
    proofs: dict[str, Proof] = {}
    for host in sorted(source.living_hosts, key=lambda each: not each.kvm):
        with Connection(host) as connection:
            has = observation.observe(connection, filter(None, artifacts.values()))
            for name, artifact in artifacts.items():
                if _runs(source, host, has, name, artifact) and name not in proofs:
                    proofs[name] = Proof(artifact, _digest(connection, artifact), host)
                    if not host.kvm:
                        say(f"warning: {host.name} has `kvm: false`, so nothing started {name}")
    if missing := sorted(set(images) - proofs.keys()):
        raise FleetspecError(f"no host of {source.name} runs {missing[0]}; apply that fleet first")
    return proofs


def fetch(
    fleet: Fleet, image: str, pins: Mapping[str, str], hosts: Iterable[Host], say: Say
) -> None:
    """Put a promoted image into the cache, from the first of the hosts that has its bytes."""
    digest = promoted.digest(image, pins)

    def download(target: Path) -> None:
        say(f"Fetching the image {image}")
        drive, failures = target.parent / layout.IMAGE_DRIVE, []
        for host in hosts:
            try:
                if _receive(host, digest, drive):
                    return archive.write_artifact(target, {layout.IMAGE_DRIVE: archive.File(drive)})
            except HostError as error:
                failures.append(f"\n  {error}")
        raise FleetspecError(
            f"images.{image}: no host of either fleet has its pinned bytes; "
            f"promote the current image with `fleetspec promote {image}`{''.join(failures)}"
        )

    cache.entry("artifacts", f"{promoted.name(fleet.images[image], pins)}.tar", download)


def holders(fleet: Fleet) -> Iterator[Host]:
    """Yield the hosts that may have a promoted image. The other fleet is loaded only if needed."""
    yield from fleet.living_hosts
    yield from source_of(fleet).living_hosts


def _runs(source: Fleet, host: Host, has: Observed, image: str, artifact: str) -> bool:
    """Whether the host runs the image. Raises if it should, and does not run it well."""
    users = {
        agent.id: "canary" if agent.canary and agent.canary.image == image else "stable"
        for agent in source.agents()
        if image in agent.images
    }
    agents = {name: a for a in has.agents if (name := f"{a.tenant}/{a.name}") in users}
    if not agents:
        return False
    apply = f"apply {source.name} first"
    if not all(artifact in agent.artifacts for agent in agents.values()):
        raise HostError(host.name, f"it runs another build of {image} than the lock's; {apply}")
    if not (has.confirmed and has.artifacts.get(artifact)) or has.previous_secrets:
        raise HostError(host.name, f"its release has not passed the health check and soak; {apply}")
    if has.instances is None:
        raise HostError(host.name, f"its scheduler does not answer; {apply}")
    for each in has.instances:
        side = "canary" if each.canary else "stable"
        is_failing = each.fell_back or each.crashes.looping
        if is_failing and side == users.get(f"{each.tenant}/{each.agent}"):
            raise HostError(host.name, f"{each.name} is failing on {image}; fix that first")
    return True


def _digest(connection: Connection, artifact: str) -> str:
    directory = f"{layout.artifacts_dir(connection.host.storage.path)}/{artifact}"
    listed = printable(connection.run(["cat", f"{directory}/{layout.CHECKSUMS}"]).stdout)
    if found := re.fullmatch(rf"([0-9a-f]{{64}})  {layout.IMAGE_DRIVE}", listed):
        return found[1]
    raise HostError(connection.host.name, f"{directory} is damaged; apply that fleet again")


def _receive(host: Host, digest: str, target: Path) -> bool:
    received, directory = hashlib.sha256(), layout.artifacts_dir(host.storage.path)
    with Connection(host) as connection, target.open("wb") as file:
        sender = connection.start(["sh", "-c", _SEND, "sh", directory, digest], _SECONDS)
        with contextlib.closing(sender):
            for piece in iter(sender.read, b""):
                received.update(piece)
                file.write(piece)
    return received.hexdigest() == digest
