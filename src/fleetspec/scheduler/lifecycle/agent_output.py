"""Keeps an agent's own output in its log.

Alerts, the journal and the audit trail outlive an erasure and reach other readers, so they get
only a cause in words that are listed here. The list also covers what older supervisors send.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.errors import harmless
from fleetspec.scheduler.system.release import Agent
from fleetspec.scheduler.vm.jail import Jail

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

_STEP = "(?:quiesce|after_restore|verify|reseed)"
_CAUSE = re.compile(
    rf"the {_STEP} hook (?:ran for more than \d{{1,4}} s|ended with status \d{{1,3}})"
    rf"|the {_STEP} callback failed(?:: (?:it returned False|its process ended|timed out)\Z)?"
    r"|the image's HEALTHCHECK (?:ran for more than \d{1,6} s|ended with status \d{1,3})"
    r"|nothing listens on port \d{1,5} \(listen on all addresses, not only on loopback\)"
    r"|port \d{1,5} does not answer"
    r"|port \d{1,5} is open, but does not answer HTTP"
    r"|port \d{1,5} is open, but the proxy there has no server behind it \(502\)"
)
_HEALTH = re.compile(r"GET \S+ gave (?:.HTTP/1\.[01] (\d{3}))?")
_LONGEST_FAILURE = 4000
_LONGEST_HEADING = 400


def cause_of(failure: str) -> str:
    if known := _CAUSE.match(failure):
        return known[0]
    if health := _HEALTH.match(failure):
        return f"its `health` path gave {f'status {health[1]}' if health[1] else 'no HTTP reply'}"
    return "the guest reported a failure"


def report(manager: InstanceManager, instance: Instance, failure: str) -> str:
    """Log what the guest said about a failed start or hook, and return a cause that is safe."""
    return f"{cause_of(failure)} ({keep(manager, instance, failure)})"


def report_end(manager: InstanceManager, instance: Instance, jail: Jail) -> str:
    """Log an ended VM's console, to which the agent can write, and return a cause that is safe."""
    return f"{jail.why_ended()} ({keep_console(manager, instance, jail, 'the VM ended, and')})"


def keep_console(manager: InstanceManager, instance: Instance, jail: Jail, heading: str) -> str:
    said = jail.last_words(_LONGEST_FAILURE - _LONGEST_HEADING)
    return keep(manager, instance, f"{heading} its console said: {said}")


def keep(manager: InstanceManager, instance: Instance, text: str) -> str:
    """Log the text and say where to read it. A drill or a new fork uses its parent's log."""
    row = instance.row
    if row.scratch and row.forked_from and (parent := manager.database.instance(row.forked_from)):
        instance, text = manager.registry.load(parent), f"in {row.key}: {text}"
    instance.log.append(f"fleetspec: {harmless(text, _LONGEST_FAILURE)}\n")
    return "see `fleetspec agent logs`"


def masked(agent: Agent | None, text: str, *, keep_lines: bool = False) -> str:
    """Hide the agent's secrets in its output."""
    secrets = agent.secrets.values() if agent else ()
    values = (value.strip().decode(errors="replace") for value in secrets)
    for value in sorted(filter(None, values), key=len, reverse=True):
        text = text.replace(value, "[secret]" + "\n" * value.count("\n") * keep_lines)
    return text


def stored_note(note: str | None) -> str | None:
    """Remove the `quiesce` hook's output, which an older scheduler put in a snapshot's note."""
    if note and note.startswith("the quiesce ") and "`fleetspec agent logs`" not in note:
        return cause_of(note)
    return note
