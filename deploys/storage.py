"""The directories for releases, artifacts and the agents' state."""

import shlex

from pyinfra.operations import server

from fleetspec.rollout import storage_files
from fleetspec.rollout.deploy_context import current_target

target = current_target()
plan = target.plan

if directories := plan.directories:
    server.shell(
        name=target.step("storage", f"making {', '.join(directories)}"),
        commands=" && ".join(
            shlex.join(["install", "-d", "-o", "root", "-g", "root", "-m", f"00{mode}", "--", path])
            for path, mode in directories.items()
        ),
    )

if plan.marks_storage or plan.recovers or plan.earlier_lifetimes:
    storage_files.prepared_storage(target=target, name=target.step("storage", "preparing it"))
