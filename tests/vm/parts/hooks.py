"""An agent whose hooks are commands. Each logs its run, and fails when a file says so."""

from tests.vm.parts import SECRETS, notes

_HOOK = 'echo "$0 $(cat /run/fleetspec/reason)" >> /data/hooks; test ! -e "/data/fail-$0"'


def declare(lab, fleet, stack):
    hooks = {name: ["sh", "-c", _HOOK, name] for name in ("quiesce", "after_restore", "verify")}
    hooked = {**notes.AGENT, "hooks": hooks, "secrets": SECRETS, "health": "/"}
    fleet["tenants"]["demo"]["agents"]["hooked"] = hooked
