"""Builds artifacts on the operator's machine, for `apply` to push to hosts.

- fleetspec flattens image layers itself, so that no layer's path is created on the operator's
  machine.
- A Debian build is named by its packages' versions, so an update with nothing new restarts nothing.
"""

from fleetspec.images import pins
from fleetspec.images.artifacts import artifact_names, build
from fleetspec.images.local_files import contents, omissions
from fleetspec.images.scheduler import clients_name

__all__ = ["artifact_names", "build", "clients_name", "contents", "omissions", "pins"]
