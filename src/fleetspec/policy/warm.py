"""When an agent may start from a warm template, which holds its process already running."""

from fleetspec.contract.host import AgentConfig


def why_a_callback_is_needed(config: AgentConfig) -> str | None:
    """Return the error for this agent if its code registers no `after_restore` callback."""
    if config.boot.start != "warm" or config.hooks.after_restore:
        return None
    if config.per_user or set(config.keys) - {"", "1"}:
        harm = "its instances would share their random generators and any key made at the start"
    elif config.secrets:
        harm = "its `secrets` would never reach it, since a warm template's environment has none"
    else:
        return None
    return (
        f"{config.tenant}/{config.name} has a `warm` image and no `after_restore`, so {harm}; "
        "add `hooks.after_restore` or an `sdk.after_restore` callback, or set `start: fresh`"
    )
