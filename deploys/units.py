"""The links that enable the units. They lead through `current`, so units switch with the rest."""

import posixpath
import shlex

from pyinfra.operations import server

from fleetspec.rollout.deploy_context import current_target

target = current_target()

# `systemctl enable` would resolve `current`, and link to a release that is later removed.
if links := target.plan.links:
    server.shell(
        name=target.step("units", "linking and enabling the units"),
        commands=" && ".join(
            [
                shlex.join(["mkdir", "-p", *sorted(set(map(posixpath.dirname, links)))]),
                *(shlex.join(["ln", "-sfnT", to, link]) for link, to in links.items()),
                "sync -f /etc/systemd/system",
            ]
        ),
    )
