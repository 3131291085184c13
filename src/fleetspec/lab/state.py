"""The record of a lab. It is written before anything is made, so `down` can find all of it."""

import os
import shutil
from pathlib import Path
from typing import Literal

import msgspec

from fleetspec.contract.record import Record
from fleetspec.errors import FleetspecError, UsageError

FORMAT = 1
# Disks and sockets live here, not in the fleet's directory: a socket's path must be short.
LABS = Path("/var/lib/fleetspec-lab")
PRIVATE = ".lab"
RUN_LINK = f"{PRIVATE}/run"
_FILE = "lab.json"

Kind = Literal["vm", "container"]


class Host(Record, frozen=True, kw_only=True):
    name: str
    address: str
    port: int
    host_key: str


class Lab(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str
    directory: str
    made_directory: bool
    kind: Kind
    distro: str
    hosts: tuple[Host, ...] = ()
    # The fleet's files that `up` made, with their SHA-256.
    written: dict[str, str] = msgspec.field(default_factory=dict)

    @property
    def home(self) -> Path:
        return LABS / self.id

    def host(self, name: str) -> Host:
        for host in self.hosts:
            if host.name == name:
                return host
        known = ", ".join(host.name for host in self.hosts)
        raise UsageError(
            f"{self.directory}: the lab has no host {name!r}; "
            + (f"name one of {known}" if known else "it has not finished starting")
        )

    def save(self) -> None:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = self.home / f"{_FILE}.partial"
        with partial.open("wb") as file:
            file.write(msgspec.json.encode(self))
            file.flush()
            os.fsync(file.fileno())
        partial.rename(self.home / _FILE)

    def delete(self) -> None:
        """Remove the lab's home. The record goes last, so an interrupted removal can resume."""
        for path in list(self.home.iterdir()):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != _FILE:
                path.unlink()
        (self.home / _FILE).unlink()
        self.home.rmdir()


def find(directory: Path) -> Lab | None:
    """Find a directory's lab, even if the directory was deleted or moved. A copy has no lab."""
    directory = directory.resolve()
    for path in sorted(LABS.glob(f"*/{_FILE}")):
        try:
            lab = msgspec.json.decode(path.read_bytes(), type=Lab)
        except FileNotFoundError:
            continue
        except msgspec.DecodeError as error:
            if _links_to(directory, path.parent):
                raise FleetspecError(
                    f"{path}: the lab's record is damaged ({error}); "
                    "stop its hosts by hand and remove that directory"
                ) from None
            continue
        original = Path(lab.directory)
        moved = _links_to(directory, lab.home) and not _links_to(original, lab.home)
        if original == directory or moved:
            return msgspec.structs.replace(lab, directory=str(directory))
    return None


def load(directory: Path) -> Lab:
    require_root()
    lab = find(directory)
    if lab is None:
        raise UsageError(f"{directory}: no lab is up here; start one with `fleetspec lab up`")
    return lab


def require_root() -> None:
    if os.geteuid() != 0:
        raise FleetspecError("the lab makes disks and namespaces, which needs root; use sudo")


def _links_to(directory: Path, home: Path) -> bool:
    return os.path.realpath(directory / RUN_LINK) == os.path.realpath(home)
