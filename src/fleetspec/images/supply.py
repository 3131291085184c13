"""Gets the artifacts that an apply pushes, from a folder that was built elsewhere or by building.

It finds out that it can get all of them before it builds the first.
"""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fleetspec.errors import FleetspecError
from fleetspec.images import artifacts, cache, promoted, tools
from fleetspec.images.bundle import Bundle
from fleetspec.images.pins import Pins
from fleetspec.spec import Fleet
from fleetspec.spec.problems import abridged

_NAMED = 4


@dataclass(frozen=True)
class Supply:
    fleet: Fleet
    pins: Pins
    prebuilt: Path | None = None  # a folder that `fleetspec build` wrote

    def without_promoted(self, names: Collection[str]) -> list[str]:
        """A promoted image is neither built nor in a folder, because it comes from a host."""
        images = self.fleet.images.values()
        fetched = {promoted.name(image, self.pins) for image in images if image.is_promoted}
        return [name for name in names if name not in fetched]

    def require(self, names: Collection[str]) -> None:
        """Raise unless these artifacts can be had. This builds nothing."""
        if self.prebuilt:
            self._require_listed(Bundle(self.prebuilt), self.without_promoted(names))
        else:
            self._require_buildable(self.without_promoted(names))

    def get(self, names: Collection[str], say: cache.Progress) -> dict[str, Path]:
        """Return the path of each artifact's tar."""
        self.require(names)
        taken = {}
        if self.prebuilt:
            bundle = Bundle(self.prebuilt)
            taken = {name: bundle.verified(name) for name in self.without_promoted(names)}
        return {n: taken.get(n) or artifacts.build(self.fleet, n, say, self.pins) for n in names}

    def _require_listed(self, bundle: Bundle, names: Collection[str]) -> None:
        if absent := [name for name in names if name not in bundle]:
            listed = [f"{self._builder(name).subject} ({name})" for name in absent]
            raise FleetspecError(
                f"{bundle.directory} lacks {abridged(listed, _NAMED)}, so it was built from other "
                "files, another fleet.lock or another version of fleetspec; commit or ignore what "
                "`git status` lists, and run `fleetspec build` on that commit with this version"
            )

    def _require_buildable(self, names: Collection[str]) -> None:
        builders = [self._builder(name) for name in names if not artifacts.is_cached(name)]
        blocked = [each for each in builders if tools.obstacle(each.needs)]
        if blocked:
            programs = tuple(dict.fromkeys(p for each in blocked for p in each.needs.programs))
            needs = tools.Needs(programs, any(each.needs.is_native for each in blocked))
            subjects = abridged([each.subject for each in blocked], _NAMED)
            raise FleetspecError(f"cannot build {subjects}: {tools.obstacle(needs)}")

    def _builder(self, name: str) -> artifacts.Builder:
        return artifacts.builder_of(self.fleet, name, self.pins)
