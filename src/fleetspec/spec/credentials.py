"""The secrets that only the operator and the hosts may have, and the rules for their values."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from fleetspec.contract import layout, risk
from fleetspec.spec.fleet import Fleet, Tenant
from fleetspec.spec.secrets import SecretRef

MIN_LENGTH = 32

# A random value of that length has 29 runs of four characters, and hardly ever repeats one.
_MIN_DISTINCT_RUNS = 24
_MIN_DISTINCT_CHARACTERS = 6
_MAKE = "make one with `openssl rand -hex 32`"


class Credential(NamedTuple):
    what: str
    reference: SecretRef
    # An old key only opens what it sealed, and another party chose an `issued` credential.
    kind: Literal["key", "old key", "token", "issued"] = "issued"
    directory: str = ""  # where a release holds a key or a token
    holder: str = ""  # credentials with one holder may be equal


def operator_credentials(fleet: Fleet) -> Iterator[Credential]:
    for tenant in fleet.tenants.values():
        yield from _of_tenant(tenant)
    for name, operator in fleet.operators.items():
        what, directory = f"the token of the operator {name}", layout.operator_tokens_dir(name)
        yield from (Credential(what, token, "token", directory, what) for token in operator.tokens)
    yield from (Credential("the webhook for alerts", s) for s in fleet.alert_secrets.values())
    yield from (Credential("a credential for tracing", s) for s in fleet.tracing_secrets)
    if fleet.ingress and fleet.ingress.tls:
        yield Credential("the ingress's private key", fleet.ingress.tls[1])
    yield from (Credential("a key of the backup's bucket", key) for key in fleet.backup_keys)
    passphrases = (host.deploys.secrets.get("storage_key") for host in fleet.hosts.values())
    for passphrase in dict.fromkeys(filter(None, passphrases)):
        yield Credential("the passphrase of a host's storage", passphrase)
    for image in fleet.images.values():
        if image.published and (login := image.published[0].login):
            yield Credential(f"the registry password of the image {image.name}", login[1])
    for repository in fleet.repositories.values():
        if isinstance(repository.url, SecretRef):
            yield Credential("the URL of a git store", repository.url)


def weakness(value: bytes) -> str | None:
    """Return why a key or token is guessable, if it is. Hosts strip padding, so it is ignored."""
    value = value.strip()
    if len(value) < MIN_LENGTH:
        return f"has fewer than {MIN_LENGTH} characters"
    runs = {value[start : start + 4] for start in range(len(value) - 3)}
    if len(runs) < _MIN_DISTINCT_RUNS or len(set(value)) < _MIN_DISTINCT_CHARACTERS:
        return "is repetitive"
    return None


def unsafe_values(
    fleet: Fleet, values: Mapping[SecretRef, bytes], is_deployed: Callable[[str, bytes], bool]
) -> Iterator[tuple[SecretRef, str]]:
    """Yield each secret that is weak or reused, with a message that holds no value.

    `is_deployed` says whether a host has a value under a directory of its release. Such a value
    goes on working until it is rotated.
    """
    known = [each for each in operator_credentials(fleet) if each.reference in values]
    users = defaultdict(list)
    for each in known:
        users[values[each.reference].strip()].append(each)
    for each in known:
        if each.kind in ("key", "token"):
            value = values[each.reference]
            twins = (other for other in users[value.strip()] if other.holder != each.holder)
            why = weakness(value) or next((f"equals {twin.what}" for twin in twins), None)
            if why and not is_deployed(each.directory, value):
                rotate = ", and list it before any key that has sealed snapshots"
                advice = _MAKE + rotate * (each.kind == "key")
                yield each.reference, f"{each.reference.position}: {each.what} {why}; {advice}"
    for agent in fleet.agents():
        directory = layout.agent_secrets_dir(agent.tenant, agent.name)
        for name, reference in agent.secrets.items():
            value = values.get(reference, b"")
            if (owners := users.get(value.strip())) and not is_deployed(directory, value):
                message = f"the secret {name} of {agent.id} equals {owners[0].what}"
                yield reference, f"{reference.position}: {message}; give the agent its own"


def _of_tenant(tenant: Tenant) -> Iterator[Credential]:
    what, directory = f"the key of the tenant {tenant.name}", layout.tenant_keys_dir(tenant.name)
    for index, key in enumerate(tenant.keys):
        yield Credential(what, key, "old key" if index else "key", directory, what)
    for name, client in tenant.clients.items():
        what = f"a token of the client {tenant.name}/{name}"
        directory = layout.client_tokens_dir(tenant.name, name)
        yield from (Credential(what, token, "token", directory, what) for token in client.tokens)
    for name, group in tenant.approvers.items():
        webhook = risk.webhook_path(tenant.name, name)
        for path in (webhook, risk.routing_key_path(webhook)):
            if secret := tenant.approver_secrets.get(path):
                yield Credential(f"the webhook of the approvers {tenant.name}/{name}", secret)
        for member in group.members:
            path = risk.token_path(tenant.name, name, member)
            if token := tenant.approver_secrets.get(path):
                what = f"the token of the approver {tenant.name}/{name}/{member}"
                # One person may approve for several groups and tenants with one token.
                yield Credential(what, token, "token", path.rpartition("/")[0], member)
    for agent in tenant.agents.values():
        for path, secret in agent.service_secrets.items():
            yield Credential(f"a credential of the service {path.split('/')[-2]}", secret)
        for store in agent.stores:
            for secret in store.secrets.values():
                yield Credential(f"the operator's credential for the store {store.name}", secret)
