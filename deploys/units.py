"""The links that enable the units. They lead through `current`, so units switch with the rest."""

from pyinfra.operations import files, server

from fleetspec.planning.hostplan import UNIT_DIRECTORY
from fleetspec.rollout.deploy_context import current_target

target = current_target()

# `systemctl enable` would resolve `current`, and link to a release that is later removed.
if links := target.plan.links:
    name = target.progress.step("units", "linking and enabling the units")
    for path, destination in links.items():
        files.link(name=name, path=path, target=destination, force=True, force_backup=False)
    server.shell(name="sync the links", commands=[f"sync -f {UNIT_DIRECTORY}"])
