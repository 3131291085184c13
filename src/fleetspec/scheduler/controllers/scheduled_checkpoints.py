"""Takes an instance's scheduled checkpoint, and reports one that fails or is not quiesced."""

from fleetspec.contract.host import AgentConfig
from fleetspec.scheduler.lifecycle import checkpoints
from fleetspec.scheduler.lifecycle.instance import LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError


async def take(manager: InstanceManager, instance: LockedInstance) -> None:
    """A problem is alerted once, however often it comes back."""
    earlier = instance.row.problems.get("checkpoint", "")
    if report := await _attempt(manager, instance):
        event, text = report
        if earlier.partition(":")[0] != text.partition(":")[0]:
            manager.alert(event, instance.row.name, text)
        await instance.set_problem("checkpoint", text)


async def _attempt(manager: InstanceManager, instance: LockedInstance) -> tuple[str, str] | None:
    """Return the alert's event and the problem's text, if there is something to report."""
    try:
        saved = await checkpoints.create(manager, instance, "scheduled")
    except OperationError as error:
        return "checkpoint failed", f"a scheduled checkpoint failed: {error}"
    config = instance.agent.config
    # An instance without memory has nothing to quiesce, and that loss was reported already.
    if saved.consistency == "crash" and saved.template and _expects_quiescing(config):
        cause = saved.note or "it has no `quiesce` hook or callback"
        remedy = "fix that, or set `consistency: crash`" if config.group else "fix that"
        text = f"its last scheduled checkpoint is only crash-consistent: {cause}; {remedy}"
        return "checkpoint not quiesced", text
    return None


def _expects_quiescing(config: AgentConfig) -> bool:
    return config.group.consistency == "application" if config.group else bool(config.hooks.quiesce)
