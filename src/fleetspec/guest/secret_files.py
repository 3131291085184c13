"""The agent's secrets: their files, and which have changed since its process read them."""

import os
from pathlib import Path

from fleetspec.guest import filesystem
from fleetspec.guest.image import User


class Secrets:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.values: dict[str, bytes] = {}
        self._read: dict[str, bytes] = {}  # the credentials as the agent's process last read them
        self._owner: User | None = None

    def publish(self, values: dict[str, bytes]) -> None:
        """Make the secrets directory hold these and no others."""
        if values == self.values:
            return
        directory = self._directory
        directory.mkdir(exist_ok=True)
        for name, value in values.items():
            filesystem.replace(directory / name, value, 0o600)
        for name in set(os.listdir(directory)) - set(values):
            (directory / name).unlink()
        self.values = values
        self._chown()

    def give_to(self, owner: User) -> None:
        self._owner = owner
        self._chown()

    def differ_from(self, values: dict[str, bytes]) -> bool:
        """Whether a credential differs. A changed pin does not count."""
        return credentials(values) != credentials(self.values)

    def note_read(self) -> None:
        self._read = credentials(self.values)

    def unread(self) -> list[str]:
        """Name the credentials that have changed since the agent's process last read them."""
        read, current = self._read, credentials(self.values)
        return sorted(name for name in read | current if read.get(name) != current.get(name))

    def _chown(self) -> None:
        if self._owner and self._owner.uid:
            for name in self.values:
                os.chown(self._directory / name, self._owner.uid, self._owner.gid)


def credentials(secrets: dict[str, bytes]) -> dict[str, bytes]:
    """Select the agent's secrets and store URLs, leaving out the pins that arrive with them."""
    return {
        name: value
        for name, value in secrets.items()
        if not name.startswith("FLEETSPEC_") or name.endswith("_URL")
    }
