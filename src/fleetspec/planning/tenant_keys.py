"""The check that a release has every tenant's key that the host's instances are encrypted under."""

import hmac
from collections import Counter
from collections.abc import Iterable, Iterator

from fleetspec.contract import layout
from fleetspec.contract.wording import counted
from fleetspec.planning.intent import Secrets
from fleetspec.planning.inventory import StoredInstance
from fleetspec.render.desired import DesiredHost


def key_id(secret: bytes) -> str:
    """The id that scheduler/snapshots/keys.py gives a key: one block of unsalted HKDF-SHA-256."""
    extracted = hmac.digest(bytes(32), secret.strip(), "sha256")
    return hmac.digest(extracted, b"fleetspec/1/id\x01", "sha256").hex()[:16]


def refusals(
    instances: Iterable[StoredInstance], desired: DesiredHost, secrets: Secrets
) -> Iterator[str]:
    """A tenant whose keys `plan` cannot read is left to `apply`, which must read them."""
    known = {}
    for tenant in {agent.tenant for agent in desired.agents.values()}:
        directory = f"{layout.tenant_keys_dir(tenant)}/"
        keys = [secrets[ref] for path, ref in desired.secrets.items() if path.startswith(directory)]
        readable = [key for key in keys if isinstance(key, bytes)]
        if readable == keys:
            known[tenant] = set(map(key_id, readable))
    stranded = [
        each
        for each in instances
        if each.tenant in known and each.key_id and each.key_id not in known[each.tenant]
    ]
    examples = {each.tenant: each.name for each in reversed(stranded)}
    for tenant, count in Counter(each.tenant for each in stranded).items():
        yield (
            f"the `key` of the tenant {tenant} lacks the key of {counted(count, 'instance')} here, "
            f"such as {examples[tenant]}. Put the old key back. To rotate it, apply "
            "`key: [NEW, OLD]`, and remove OLD once `fleetspec status` shows no instance under it. "
            "If it is lost for good, remove those instances with `fleetspec agent erase`"
        )
