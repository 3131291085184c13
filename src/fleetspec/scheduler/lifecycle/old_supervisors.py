"""Substitutes for the calls that a supervisor of revision 0 lacks."""

from fleetspec.contract import guest
from fleetspec.contract.control import Exec
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm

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
