"""An application that gives a user an agent, and tries something risky on a copy of it.

Run it with URL, TENANT and TOKEN set. Its agent is the `notes` one that `fleetspec init` writes,
with `per_user`.
"""

import os
import sys

from fleetspec_client import Client

with Client(os.environ["URL"], os.environ["TENANT"], os.environ["TOKEN"]) as fleet:
    agent = fleet.create("notes", key=sys.argv[1], labels={"plan": "trial"})
    fleet.call(agent, content="buy milk")
    fleet.checkpoint(agent, "clean")

    copy = fleet.fork(agent)
    print("copy:", *fleet.call(copy, content="an experiment").json()["notes"], sep="\n  ")

    fleet.call(agent, content="a mistake")
    fleet.restore(agent, "clean")
    print("restored:", *fleet.call(agent).json()["notes"], sep="\n  ")

    fleet.erase(agent)
    print("left:", len(list(fleet.instances(labels={"plan": "trial"}))))
