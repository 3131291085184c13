"""The steps of a reboot: count what a new kernel would cost, save the agents, reboot and wait."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from fleetspec.contract import control
from fleetspec.engine.scripts import script
from fleetspec.rollout import kernel_updates
from fleetspec.spec import Fleet, Host
from fleetspec.spec.model.deploys import ENCRYPTED_STORAGE
from fleetspec.ssh import errors
from fleetspec.ssh.connection import Connection
from fleetspec.ssh.control import Control

_SAVING_SECONDS = 3600
_PAUSE_SECONDS = 3
_NAMED = 10


class Mark(msgspec.Struct, frozen=True):
    """What a reboot of a group leaves on each of its hosts until it has finished."""

    boot: str  # the id of the boot that is to end
    stranded: int | None  # how many sleepers may be stranded afterwards; None allows any number


@dataclass(frozen=True)
class Boot:
    id: str
    kernel: str
    newest_kernel: str | None = None  # the one that a boot loader picks unless told otherwise
    uptime: float = 0.0
    wants_reboot: bool = False  # An update has asked for one.
    mark: Mark | None = None


@dataclass(frozen=True)
class Stakes:
    """Counts of instances. The last two say what another kernel would do to those with memory."""

    awake: int
    cold_booted: int
    refused: int


def read_boot(connection: Connection) -> Boot:
    said = errors.printable(connection.run(script("reboot", "boot")).stdout)
    lines = [line.partition(" ")[::2] for line in said.splitlines()]
    facts = dict(lines)
    if not facts.keys() >= {"id", "kernel", "uptime"}:
        raise errors.HostError(connection.host.name, "cannot tell its kernel; check `uname -r`")
    installed = (file.removeprefix("vmlinuz-") for name, file in lines if name == "installed")
    return Boot(
        id=facts["id"],
        kernel=facts["kernel"],
        newest_kernel=kernel_updates.newest(installed),
        uptime=float(facts["uptime"]),
        wants_reboot="wants_reboot" in facts,
        mark=_decoded(facts.get("mark", "")),
    )


def _decoded(mark: str) -> Mark | None:
    try:
        return msgspec.json.decode(mark, type=Mark)
    except msgspec.DecodeError:
        return None


def stakes(fleet: Fleet, instances: Iterable[control.InstanceInfo]) -> Stakes:
    cold = {agent.id for agent in fleet.agents() if agent.on_incompatible == "cold_boot"}
    with_memory = [each for each in instances if each.state in ("awake", "waking", "asleep")]
    cold_booted = sum(f"{each.tenant}/{each.agent}" in cold for each in with_memory)
    awake = sum(each.state != "asleep" for each in with_memory)
    return Stakes(awake, cold_booted, refused=len(with_memory) - cold_booted)


def put_to_sleep(connection: Connection, *, force: bool) -> list[str]:
    """Return a line for each agent that could not be saved, which only `force` allows."""
    with contextlib.closing(Control(connection)) as scheduler:
        causes = scheduler.call(control.CLOSE, control.Close(force=force), timeout=_SAVING_SECONDS)
    lines = [errors.printable(f"{name}: {cause}") for name, cause in sorted(causes.items())]
    if lines and not force:
        heading = (
            f"not rebooted, as {len(lines)} of its agents could not be saved; "
            "fix that, or add --force to give up their memory"
        )
        raise errors.HostError(connection.host.name, "\n  ".join([heading, *lines[:_NAMED]]))
    return lines


def begin(connection: Connection) -> None:
    # The host may hang up before the command has ended.
    with contextlib.suppress(errors.UnreachableError):
        result = connection.run(["systemctl", "reboot"])
        if result.status > 0:
            raise errors.HostError(
                connection.host.name,
                f"`systemctl reboot` failed ({errors.printable(result.stderr)}); fix that and "
                f"try again. Its agents can wake in {control.CLOSED_SECONDS} s",
            )


def stays_locked(host: Host) -> bool:
    """Whether only an apply can unlock the host's storage after a boot."""
    is_encrypted = any(each.name == ENCRYPTED_STORAGE for each in host.deploys.before)
    return is_encrypted and host.deploys.data.get("storage_unlock") != "boot"


def await_return(host: Host, before: Boot, seconds: float) -> Boot:
    """Wait until the host has booted again and its scheduler answers."""
    deadline, state = time.monotonic() + seconds, "it has not gone down yet"
    while time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
        try:
            with Connection(host) as connection:
                if (boot := read_boot(connection)).id != before.id:
                    if not stays_locked(host):
                        Control(connection).call(control.HEALTH)
                    return boot
        except errors.HostError as error:
            state = error.problem
    raise errors.HostError(
        host.name,
        f"not back after {seconds:g} s; look at its console, then run `fleetspec status`. "
        f"Last seen: {state}",
    )
