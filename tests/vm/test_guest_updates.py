"""`agent upgrade`, with a real guest."""

import json

import pytest

from fleetspec.contract import control, layout
from tests.support.lab_host import SCHEDULER, STORAGE

pytestmark = [pytest.mark.full, pytest.mark.needs("notes")]


def test_a_sleeper_on_an_earlier_guest_restarts_on_the_current_one(lab, host, agents):
    agent = agents("other/keeper")
    agent.call(control.WAKE)
    agent.sh("echo kept > /data/note")
    earlier = agent.sleep()
    # The host gets the same guest under another name, which spares this test a Debian build.
    config, renamed = f"{layout.CURRENT}/{layout.HOST_FILE}", "guest-later-build"

    def rename(old, new):
        host.sh(f"sed -i s/{old}/{new}/ {config}; systemctl restart {SCHEDULER}")
        host.client.close()

    host.sh(f"cd {STORAGE}/artifacts && cp -aT {earlier.guest} {renamed}")
    rename(earlier.guest, renamed)
    try:
        assert agent.info.outdated
        done = json.loads(lab.run("agent", "upgrade", agent.name, "--yes", "--json").stdout)
        assert done == {"restarted": [agent.name], "failed": {}}
        assert (agent.info.state, agent.info.guest, agent.info.outdated) == (
            "asleep",
            renamed,
            False,
        )
        assert "restart" in [checkpoint.reason for checkpoint in agent.checkpoints()]
        assert agent.sh("cat /data/note") == "kept"
        # The spec still has the first guest, so for a plan it is now the instance that differs.
        assert "move them with `fleetspec agent upgrade`" in lab.run("plan").stdout
    finally:
        rename(renamed, earlier.guest)
