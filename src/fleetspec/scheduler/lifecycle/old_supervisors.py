"""Substitutes for the calls that a supervisor of revision 0 lacks."""

import contextlib
import os
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from fleetspec.contract import guest
from fleetspec.contract.control import Call, Exec, Nothing, Request
from fleetspec.contract.record import Record
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.system.errors import OperationError

# The supervisor's own shell is tried first, but only root can reach it.
_SHELLS = (("/proc/1/root/usr/bin/busybox", "sh"), ("/bin/sh",))
_CANNOT_RUN = 127
_ANSWER_SECONDS = 30
# The main process is another child of the supervisor, and leads a process group.
STOP_SCRIPT = """
for status in /proc/[0-9]*/status; do
    pid=${status#/proc/}; pid=${pid%/status}
    while read -r key value; do
        [ "$key" = PPid: ] || continue
        [ "$value" = "$PPID" ] && [ "$pid" != $$ ] && leaders="$leaders $pid"
        break
    done <"$status"
done 2>/dev/null
for pid in $leaders; do kill -15 "$pid"; done
for pid in $leaders; do
    while kill -0 "$pid"; do sleep 0.1; done
    kill -15 "-$pid"
    while kill -0 "-$pid"; do sleep 0.1; done
done 2>/dev/null
exit 0
"""
_HAS_CALLBACKS = 'set -- /run/fleetspec/callbacks/*; [ -e "$1" ]'


class _Log(Record, frozen=True, kw_only=True):
    log: str


_LOG = Call(guest.ACTIVITY.name, Nothing, _Log)
_WithLog = TypeVar("_WithLog", guest.Activity, guest.Frozen)


async def call_for_log(
    vm: RunningVm, call: Call[Request, _WithLog], args: Request, timeout: float
) -> _WithLog:
    """Make a call that collects the guest's log, and add the logs of answers that were lost.

    Such a supervisor tells of an exit only in its log, and hands each line over once. It remembers
    its last answers, so each call's id is kept in a file until the answer has arrived.
    """
    if vm.revision:
        return await vm.link.call(call, args, timeout)
    lost: list[Path] = vm.lost_calls
    vm.lost_calls, own = [], vm.open_calls / os.urandom(8).hex()
    with contextlib.suppress(OSError):  # A full disk must not stop an agent.
        vm.open_calls.mkdir(exist_ok=True)
        own.touch()
    try:
        logs: list[str] = [await _lost_log(vm, each.name, timeout) for each in lost]
        reply = await vm.link.call(call, args, timeout, own.name)
    except BaseException:
        vm.lost_calls += [*lost, own]
        raise
    for each in (*lost, own):
        each.unlink(missing_ok=True)
    return replace(reply, log="".join([*logs, reply.log]))


async def _lost_log(vm: RunningVm, call_id: str, timeout: float) -> str:
    try:
        return (await vm.link.call(_LOG, Nothing(), timeout, call_id)).log
    except OperationError as error:
        if error.code == "failed":
            return ""  # The lost answer was a refusal.
        raise


async def stop(instance: Instance, vm: RunningVm, seconds: float) -> bool | None:
    """Send SIGTERM, and return whether the agent ended in time, or None if no shell can send it."""
    status = await _run(instance, vm, STOP_SCRIPT, seconds)
    return None if status is None else status == 0


async def has_callbacks(instance: Instance, vm: RunningVm) -> bool:
    """Whether the agent has registered any callback. Such a guest cannot tell for which hook."""
    return await _run(instance, vm, _HAS_CALLBACKS, _ANSWER_SECONDS) == 0


async def _run(instance: Instance, vm: RunningVm, script: str, seconds: float) -> int | None:
    for shell in _SHELLS:
        request = Exec(instance=instance.row.name, command=(*shell, "-c", script), timeout=seconds)
        done = await vm.link.call(guest.EXEC, request, seconds + _ANSWER_SECONDS)
        if done.status != _CANNOT_RUN:
            return done.status
    return None
