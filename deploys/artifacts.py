"""Firecracker, the guest, images and the scheduler: built by the operator, pushed once."""

from fleetspec.engine import operations
from fleetspec.rollout.deploy_context import current_target

target = current_target()

for artifact in target.plan.pushes:
    operations.artifact(
        target=target, artifact=artifact, name=target.step("artifacts", f"pushing {artifact}")
    )
