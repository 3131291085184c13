"""The secrets that a build may use. Neither its image nor its error messages may hold them."""

import mmap
import os
from pathlib import Path

from fleetspec.contract.wording import one_line
from fleetspec.errors import FleetspecError
from fleetspec.images import extraction, tools
from fleetspec.spec import secrets
from fleetspec.spec.fleet import Image

# A shorter value occurs in any image by chance, so a leak could not be told.
MIN_LENGTH = 8
_REPORTED_LINES = 40


class LeakError(FleetspecError):
    """A build wrote a secret into its image."""


class BuildSecrets:
    def __init__(self, image: Image) -> None:
        self._subject = f"images.{image.name}"
        self.values: dict[str, str] = {}
        for name, reference in image.build_secrets.items():
            value = secrets.resolve(reference)
            if len(value) < MIN_LENGTH or b"\0" in value:
                raise secrets.SecretError(
                    f"{reference.position}: the build secret {name} must be text of at least "
                    f"{MIN_LENGTH} characters; correct it, or write it in the build's own files"
                )
            self.values[name] = os.fsdecode(value)

    def masked(self, text: str) -> str:
        lines = (line for value in self.values.values() for line in (value, *value.splitlines()))
        for line in sorted(lines, key=len, reverse=True):
            if len(line) >= MIN_LENGTH:
                text = text.replace(line, "[secret]")
        return text

    def failure(self, step: str, output: str) -> FleetspecError:
        shown = tools.excerpt(self.masked(output), _REPORTED_LINES) or " none"
        lines = f"{self._subject}: {one_line(step)} failed; fix that, and try again. Its output:"
        return FleetspecError(lines + "\n".join(map(one_line, shown.split("\n"))))

    def refuse_in(self, tar: Path) -> None:
        """Raise if any file of an uncompressed tar holds a secret."""
        if not self.values:
            return
        with tar.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            for name, value in self.values.items():
                if (offset := content.find(os.fsencode(value))) >= 0:
                    with extraction.opened(tar) as members:
                        *_, holder = (each.name for each in members if each.offset <= offset)
                    path = "/" + self.masked(holder).removeprefix("./")
                    raise LeakError(
                        f"{self._subject}: the build wrote the secret {name} into "
                        f"{extraction.quoted(path)}, which every guest could read; have the same "
                        "step delete that file, and give agents their own `secrets`"
                    )
