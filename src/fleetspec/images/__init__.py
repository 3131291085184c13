"""Builds artifacts on the operator's machine, for `apply` to push to hosts."""

from fleetspec.images import pins
from fleetspec.images.artifacts import artifact_names, build
from fleetspec.images.local_files import contents, omissions
from fleetspec.images.scheduler import clients_name

__all__ = ["artifact_names", "build", "clients_name", "contents", "omissions", "pins"]
