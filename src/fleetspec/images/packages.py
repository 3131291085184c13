"""The Debian packages of the guest and of each image, as the lock records them.

A package set has the line `KEY SUITE@DATE`, and a line `KEY/PACKAGE VERSION` for each package.
A build installs exactly those versions, and they are part of the names of its layer and its
artifacts. So a name means the same packages on every machine, and an update that finds nothing new
restarts nothing.
"""

import contextlib
import datetime
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from fleetspec.errors import FleetspecError
from fleetspec.images import apt, guest, recipe
from fleetspec.images.cache import Progress
from fleetspec.spec.fleet import DebianRecipe, Fleet, Image

# The date of an image that was built before the lock recorded versions. It keeps its name.
_UNDATED = "undated"

Pins = Mapping[str, str]


@dataclass(frozen=True)
class PackageSet:
    key: str  # in the lock
    handles: tuple[str, ...]  # for `lock --update`
    suite: str
    mirror: str | None
    wanted: tuple[str, ...]  # as apt's arguments
    images: tuple[Image, ...] = ()

    @property
    def subject(self) -> str:
        return f"the image {', '.join(self.handles)}" if self.images else "the guest"

    @property
    def remedy(self) -> str:
        return f"run `fleetspec lock --update {self.handles[0]}` and apply"

    def date(self, pins: Pins) -> str:
        return pins.get(self.key, "").rpartition("@")[2]

    def is_unrecorded(self, pins: Pins) -> bool:
        return self.date(pins) == _UNDATED

    def movable(self, pins: Pins) -> dict[str, str]:
        """Return the locked versions, except those that the spec holds with `NAME=VERSION`."""
        locked = versions(pins, self.key).items()
        return {name: each for name, each in locked if f"{name}={each}" not in self.wanted}

    def look_up(self, index: apt.Index) -> dict[str, str]:
        doing = f"look up the Debian packages of {self.subject}"
        found = index.versions(self.wanted, doing)
        if not self.images:
            # The guest holds the kernel without its dependencies.
            kernel = guest.KERNEL_PACKAGE
            found[kernel] = index.versions([kernel], doing)[kernel]
        return found

    def lines(self, date: str, versions: Mapping[str, str]) -> dict[str, str]:
        # The lock's names cannot hold a plus sign, and Debian's cannot hold an underscore.
        listed = {f"{self.key}/{name.replace('+', '_')}": v for name, v in versions.items()}
        return {self.key: f"{self.suite}@{date}", **listed}


def guest_key(fleet: Fleet) -> str:
    return f"debian-guest-{guest.layer_name(fleet.guest.revision, {})[:8]}"


def image_key(debian: DebianRecipe) -> str:
    """The key depends on the recipe alone, so that renaming an image restarts nothing."""
    return f"debian-{recipe.layer_name(debian, {})[:8]}"


def versions(pins: Pins, key: str) -> dict[str, str]:
    return {
        name.removeprefix(f"{key}/").replace("_", "+"): version
        for name, version in sorted(pins.items())
        if name.startswith(f"{key}/")
    }


def package_sets(fleet: Fleet) -> list[PackageSet]:
    key = guest_key(fleet)
    sets = {key: PackageSet(key, (guest.HANDLE,), guest.SUITE, fleet.guest.mirror, guest.PACKAGES)}
    for image in fleet.images.values():
        if debian := image.debian:
            key, wanted = image_key(debian), ("?essential", *debian.packages)
            known = sets.get(key) or PackageSet(key, (), debian.suite, debian.mirror, wanted)
            handles, images = (*known.handles, image.name), (*known.images, image)
            sets[key] = replace(known, handles=handles, images=images)
    return list(sets.values())


def held(fleet: Fleet, recorded: Pins) -> dict[str, str]:
    """Return the lines that the lock has. A set that it lacks gets a line without a date."""
    pins: dict[str, str] = {}
    for each in package_sets(fleet):
        date = each.date(recorded)
        if not date and any(recipe.name(image, {}) in recorded.values() for image in each.images):
            date = _UNDATED
        pins |= each.lines(date, versions(recorded, each.key))
    return pins


def resolve(fleet: Fleet, recorded: Pins, update: Collection[str], say: Progress) -> dict[str, str]:
    """Ask the mirror about each set that has no date, or that `update` names."""
    known = held(fleet, recorded)
    pins: dict[str, str] = {}
    with contextlib.ExitStack() as stack:
        indexes: dict[tuple[str, str | None], apt.Index] = {}
        for each in package_sets(fleet):
            date, found = each.date(known), versions(known, each.key)
            if not date or any(handle in update for handle in each.handles):
                source, name = (each.suite, each.mirror), ", ".join(each.handles)
                if source not in indexes:
                    _require_apt(each)
                    indexes[source] = stack.enter_context(apt.index(apt.sources(*source)))
                before = found
                found = each.look_up(indexes[source])
                if found != before or not date:
                    if date:
                        changed = len(found.items() - before.items())
                        say(f"{name}: Debian packages with a new version: {changed}")
                    date = datetime.datetime.now(datetime.UTC).date().isoformat()
            pins |= each.lines(date, found)
    return pins


def pending_updates(fleet: Fleet, pins: Pins) -> Iterator[str]:
    """Describe each package set that lacks a security update, with the next step."""
    for each in package_sets(fleet):
        name, remedy = each.subject, each.remedy
        if each.is_unrecorded(pins):
            yield f"the lock does not record the package versions of {name}; {remedy}"
        elif newer := apt.security_updates(each.suite, each.mirror, versions(pins, each.key)):
            listed = ", ".join(f"{package} {version}" for package, version in newer.items())
            yield f"{name}, from {each.date(pins)}, lacks security updates ({listed}); {remedy}"


def _require_apt(each: PackageSet) -> None:
    if not apt.is_installed():
        raise FleetspecError(
            f"cannot look up the Debian packages of {each.subject}: this machine has no apt; "
            "run `fleetspec build --out DIR` on x86-64 Debian, such as in CI, after any "
            "`fleetspec lock --update` there. Then copy DIR/fleet.lock beside the spec, and run "
            "`fleetspec apply --artifacts DIR` here"
        )
