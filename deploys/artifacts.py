"""Firecracker, the guest, images and the scheduler: built by the operator, pushed once."""

from fleetspec.contract import layout
from fleetspec.engine import operations
from fleetspec.rollout.deploy_context import current_target

target = current_target()

for artifact in target.plan.pushes:
    operations.artifact(
        name=target.progress.step("artifacts", f"pushing {artifact}"),
        directory=layout.artifacts_dir(target.host.storage.path),
        artifact=artifact,
        build=target.tar_of,
    )
