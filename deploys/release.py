"""The rendered tree and its secrets: staged, switched, loaded, and confirmed by the health gate."""

import pyinfra
from pyinfra.operations import systemd

from fleetspec.engine import operations
from fleetspec.rollout import recovery
from fleetspec.rollout.deploy_context import current_target

target = current_target()
plan = target.plan

if plan.switch:
    operations.staged_release(target=target, name=target.step("upload", "sending the release"))
    operations.current_release(target=target, name=target.step("switch", "making it current"))

if plan.links or plan.start:
    systemd.daemon_reload(name=target.step("systemd", "reading the units"))
for unit in plan.start:
    systemd.service(name=target.step("start", unit), service=unit, running=True)

if plan.scheduler:
    operations.loaded_release(
        target=target,
        restart=plan.scheduler == "restart",
        name=target.step("scheduler", f"{plan.scheduler}ing"),
    )

if plan.recovers:
    recovery.earlier_machine_fenced(
        target=target, name=target.step("fence", "stopping any earlier machine of this name")
    )

if plan.has_changes:
    operations.confirmed_release(
        target=target, name=target.step("gate", "checking over a new connection")
    )

if pyinfra.is_cli:
    # The stock command has no soak to wait for.
    operations.no_previous_secrets(target=target, name="previous secrets")
