"""What follows the health gate: fleet.lock learns the id of the host's storage."""

import pyinfra

from fleetspec.rollout import storage_files
from fleetspec.rollout.deploy_context import current_target

target = current_target()

if not target.storage_id_is_recorded:
    storage_files.recorded_id(target=target, name="lock")
if pyinfra.is_cli and target.plan.has_changes:
    # The stock command has no soak to wait for.
    storage_files.no_earlier_lifetimes(target=target, name="lifetimes")
