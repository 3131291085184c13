"""Importing this puts the host's scheduler and its libraries on the path, as its launcher does."""

from pathlib import Path

RELEASE = Path("/etc/fleetspec/current")

exec((RELEASE / "bin/fleetspec-host").read_text().partition("\nif sys.argv")[0])
