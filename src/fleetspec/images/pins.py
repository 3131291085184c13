"""Inputs whose names can move, each held to one digest by a line of the lock.

A pin is `SOURCE@DIGEST`, under its name in the lock. One that is not resolved yet has no digest,
so it equals no line of any lock. Debian packages have lines of their own: see `packages`.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

from fleetspec.contract.host import fingerprint
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.images import container, packages, promoted, prompts
from fleetspec.spec import Fleet, Image
from fleetspec.spec.git import COMMIT
from fleetspec.spec.oci import Archived, Published
from fleetspec.spec.problems import shown, suggest

Pins = packages.Pins


@dataclass(frozen=True)
class _Input:
    key: str  # in the lock
    handles: tuple[str, ...]  # for `lock --update`
    source: str
    pattern: str  # of its digest
    look_up: Callable[[], str]
    given: str = ""  # a digest in the spec itself
    is_local: bool = False

    def pin(self, digest: str) -> str:
        return f"{quote(self.source, safe='/:@')}@{digest}"

    def held(self, recorded: Pins) -> str:
        digest = digest_of(recorded, self.key)
        is_current = recorded.get(self.key) == self.pin(digest)
        return self.given or (digest if is_current and re.fullmatch(self.pattern, digest) else "")


def image_key(image: Image) -> str:
    return f"oci/{image.name}"


def base_key(image: Image, base: Published) -> str:
    return f"base/{image.name}-{fingerprint(base.reference)[:8]}"


def digest_of(pins: Pins, key: str) -> str:
    return pins.get(key, "").rpartition("@")[2]


def held(fleet: Fleet, recorded: Pins) -> dict[str, str]:
    """Return the pins that the lock and the spec already determine, without any lookup."""
    pins = {each.key: each.pin(each.held(recorded)) for each in _inputs(fleet)}
    return pins | promoted.held(fleet, recorded) | packages.held(fleet, recorded)


def resolve(fleet: Fleet, recorded: Pins, update: Collection[str] | None = None) -> dict[str, str]:
    """Look up what has no pin, and what `update` names. An empty `update` names all."""
    inputs = list(_inputs(fleet))
    handles = {handle for each in inputs for handle in each.handles}
    handles |= {handle for each in packages.package_sets(fleet) for handle in each.handles}
    for handle in update or ():
        if handle not in handles:
            advice = suggest(handle, handles, "leave out the name")
            raise UsageError(f"--update: {shown(handle)} is nothing that has a pin; {advice}")
    asked = () if update is None else update or handles
    pins = {}
    for each in inputs:
        digest = each.held(recorded)
        is_asked = any(name in asked for name in each.handles)
        if not digest or (is_asked and not each.given):
            before, digest = digest, each.look_up()
            if digest != before:
                _say(f"{each.handles[0]}: {each.source} is {digest}")
        elif each.is_local and _has_moved(each, digest):
            _say(
                f"warning: {each.source} now holds another image than the pinned one; "
                f"to use it, run `fleetspec lock --update {each.handles[0]}`"
            )
        pins[each.key] = each.pin(digest)
    return pins | promoted.held(fleet, recorded) | packages.resolve(fleet, recorded, asked, _say)


def _say(text: str) -> None:
    print(text, file=sys.stderr)  # standard output may be JSON


def _has_moved(each: _Input, digest: str) -> bool:
    # Only a build needs the archive, so not every operator has it.
    with contextlib.suppress(FleetspecError, OSError):
        return each.look_up() != digest
    return False


def _inputs(fleet: Fleet) -> Iterator[_Input]:
    for image in fleet.images.values():
        sources: dict[str, Archived | Published] = (
            {image_key(image): image.oci} if image.oci else {}
        )
        if image.build:
            sources = {base_key(image, base): base for base in image.build.bases}
        for key, source in sources.items():
            yield _Input(
                key,
                (image.name,),
                source.reference.partition("@sha256:")[0],
                r"sha256:[0-9a-f]{64}",
                partial(container.look_up, image, source),
                given=source.digest if isinstance(source, Published) else "",
                is_local=isinstance(source, Archived),
            )
    for key, repository in fleet.repositories.items():
        yield _Input(
            key,
            repository.groups,
            str(repository),
            COMMIT,
            partial(prompts.look_up, repository),
            given=repository.ref if re.fullmatch(COMMIT, repository.ref) else "",
        )
