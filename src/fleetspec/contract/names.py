"""The names of instances and units, which are TENANT/AGENT or TENANT/AGENT/KEY."""


def split_name(name: str) -> tuple[str, str, str]:
    """Return the tenant, the agent and the key, which may hold slashes. A missing part is empty."""
    tenant, _, rest = name.partition("/")
    agent, _, key = rest.partition("/")
    return tenant, agent, key


def agent_of(name: str) -> str:
    """Return the TENANT/AGENT of an instance or a unit."""
    return "/".join(name.split("/")[:2])
