"""What follows the health check: fleet.lock records the id of the host's storage."""

from functools import partial

import pyinfra

from fleetspec.engine import operations
from fleetspec.rollout.deploy_context import current_target
from fleetspec.rollout.health_check import drop_earlier_lifetimes

target = current_target()

if target.record_storage_id:
    operations.call(name="storage id", function=target.record_storage_id)

# `apply` does this after the soak, which the stock command does not have.
if pyinfra.is_cli and target.plan.has_changes:
    operations.call(name="lifetimes", function=partial(drop_earlier_lifetimes, target))
