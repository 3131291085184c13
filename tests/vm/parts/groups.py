"""An agent whose group has a store in every layer."""

from tests.support import lab_stores
from tests.support.git import Origin
from tests.support.stores import OPERATOR_PASSWORD

PROMPT = "Answer from your notes."
MCP_TOKEN = "planted-mcp-token"


def declare(lab, fleet, stack):
    group, address = lab_stores.declare(lab, fleet, dimensions=4), lab_stores.ADDRESS
    lab_stores.verify_postgres(lab)
    prompts, secrets = lab.directory / "prompts", lab.directory / "secrets"
    if not prompts.exists():
        Origin(prompts).commit({"system.md": PROMPT})
    redis = f"redis://:{OPERATOR_PASSWORD}@{address}:{lab_stores.REDIS}/0?sslmode=disable"
    (secrets / "redis").write_text(redis)
    (secrets / "crm").write_text(MCP_TOKEN)
    group |= {
        "memory": [group["memory"], {"type": "redis", "url": {"file": "secrets/redis"}}],
        "prompts": {"type": "git", "url": f"file://{prompts}", "ref": "main"},
        "tools": {"type": "mcp", "service": "crm"},
    }
    url = f"http://{address}:{lab_stores.MCP}/mcp"
    crm = {"kind": "mcp", "url": url, "bearer": {"file": "secrets/crm"}, "insecure": True}
    fleet.setdefault("services", {})["crm"] = crm
    fleet.setdefault("consistency_groups", {})["recall"] = group
    fleet["tenants"]["demo"]["agents"]["helpdesk"] = {
        "image": "recaller",
        "count": 1,
        "suspend": "manual",
        "consistency_group": "recall",
    }
