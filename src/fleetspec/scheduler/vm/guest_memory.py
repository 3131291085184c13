"""Reads from /proc which of a guest's pages are in use, and which it has given back."""

import re
from pathlib import Path

from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.files import PAGE, Extent
from fleetspec.scheduler.system.readahead import BLOCK
from fleetspec.scheduler.vm import api

Region = tuple[int, Extent]  # the address at which an extent of the memory file is mapped

_MAPPING = re.compile(rf"(?m)^(\w+)-(\w+) rw-p (\w+) .*/{api.MEMORY}$".encode())
_ENTRY_BYTES = 8
# The top two bits of an entry of `pagemap` say that the page is present or swapped out.
_IS_MAPPED = bytes(flags >= 0x40 for flags in range(256))
_UNMAPPED = re.compile(b"\0+")
_STEP = 128 * BLOCK


class GuestMemory:
    """Positions are offsets in the memory file that the VM was loaded from."""

    def __init__(self, pid: int) -> None:
        self._proc = Path(f"/proc/{pid}")

    def regions(self) -> list[Region]:
        """Return where the file is mapped. Until the guest has run, that is all of its memory."""
        found = _MAPPING.findall((self._proc / "maps").read_bytes())
        numbers = ([int(field, 16) for field in fields] for fields in found)
        return [(start, (offset, offset + end - start)) for start, end, offset in numbers]

    def touched(self, regions: list[Region]) -> list[Extent]:
        """Return the blocks in which the guest has used a page since it was loaded."""
        found = []
        for address, extent in regions:
            for start, end in files.chunks([extent], _STEP):
                flags = self._mapped(address + start - extent[0], end - start)
                for first, last in files.chunks([(0, end - start)], BLOCK):
                    if flags.find(1, first // PAGE, last // PAGE) >= 0:
                        found.append((start + first, start + last))
        return files.merged(found)

    def freed(self, regions: list[Region]) -> list[Extent]:
        """Return the pages that the guest has given back and not used since. It must be paused.

        Firecracker maps anonymous memory over them, so they read as zeros, but no diff says so.
        """
        from_file, found = files.merged(extent for _, extent in self.regions()), []
        for address, extent in regions:
            for start, end in files.chunks(files.without([extent], from_file), _STEP):
                flags = self._mapped(address + start - extent[0], end - start)
                for run in _UNMAPPED.finditer(flags):
                    found.append((start + run.start() * PAGE, start + run.end() * PAGE))
        return files.merged(found)

    def _mapped(self, address: int, length: int) -> bytes:
        """Return a byte for each page, which is 1 if the page is mapped."""
        first, count = address // PAGE, length // PAGE
        with open(self._proc / "pagemap", "rb", buffering=0) as pagemap:
            entries = files.read_at(pagemap, (first * _ENTRY_BYTES, (first + count) * _ENTRY_BYTES))
        return entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(_IS_MAPPED)
