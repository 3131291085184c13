"""The rendered tree and its secrets: staged, switched, loaded, and confirmed by a health check."""

import secrets
from functools import partial

import pyinfra
from pyinfra.operations import systemd

from fleetspec.contract import layout
from fleetspec.engine import operations
from fleetspec.rollout import fleet_deploys, health_check, recovery, tryouts
from fleetspec.rollout.deploy_context import current_target

target = current_target()
plan, step, storage = target.plan, target.progress.step, target.host.storage.path

if plan.switch:
    # A release that undoes an edit made by hand has the digest of the one that it replaces.
    release = f"{target.release.digest[:12]}-{secrets.token_hex(3)}"
    name = step("upload", "sending the release")
    operations.staged_release(name=name, release=release, contents=target.release, storage=storage)

    operations.call(name="try-out", function=partial(tryouts.before_switch, target, release))

    name = step("switch", "making it current")
    target.progress.switched = True
    artifacts = [f"{layout.artifacts_dir(storage)}/{artifact}" for artifact in plan.artifacts]
    operations.current_release(name=name, release=release, requires=artifacts)

if plan.links or plan.start:
    systemd.daemon_reload(name=step("systemd", "reading the units"))
for unit in plan.start:
    systemd.service(name=step("start", unit), service=unit, running=True)

if plan.scheduler:
    operations.scheduler(
        name=step("scheduler", f"{plan.scheduler}ing"),
        digest=target.release.digest,
        reloaded=plan.switch or plan.unconfirmed,
        restarted=plan.scheduler == "restart",
    )

if plan.recovers:
    name = step("fence", "stopping any earlier machine of this name")
    operations.call(name=name, function=partial(recovery.fence_earlier_machine, target))

if plan.has_changes:
    fleet_deploys.run(target, "after")
    name = step("gate", "checking over a new connection")
    operations.call(name=name, function=partial(health_check.confirm, target))

# `apply` does this after the soak, which the stock command does not have.
if pyinfra.is_cli and (plan.switch or target.observed.previous_secrets):
    operations.call(name="previous secrets", function=partial(health_check.retire_previous, target))
