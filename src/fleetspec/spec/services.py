"""Resolves an agent's services and a tenant's approvers, with their secrets."""

from collections.abc import Iterable, Mapping

from fleetspec.contract import risk
from fleetspec.spec.context import TENANT, Context, frozen
from fleetspec.spec.model.callers import Notify
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.services import Service
from fleetspec.spec.secrets import SecretRef
from fleetspec.spec.tree import KeyPath


def find(context: Context, tenant: str, name: str) -> tuple[Service, KeyPath] | None:
    """Return the tenant's or the fleet's service of that name, and its path in the spec."""
    if service := context.document.tenants[tenant].services.get(name):
        return service, ("tenants", tenant, "services", name)
    service = context.document.services.get(name)
    return (service, ("services", name)) if service else None


def credentials(service: Service, at: KeyPath) -> dict[str, tuple[Secret, KeyPath]]:
    """Return a service's secrets by file name: `bearer` or OAuth's, then `header-0` and so on."""
    written = {"bearer": (service.bearer, (*at, "bearer"))} if service.bearer else {}
    for key in ("client_secret", "refresh_token") if service.oauth else ():
        if secret := getattr(service.oauth, key):
            written[key] = (secret, (*at, "oauth", key))
    return written | {
        f"header-{number}": (secret, (*at, "headers", header))
        for number, (header, secret) in enumerate(sorted(service.headers.items()))
    }


def service_secrets(context: Context, tenant: str, names: Iterable[str]) -> Mapping[str, SecretRef]:
    """Return the services' credentials, by path in a release."""
    return frozen(
        (risk.credential_path(tenant, name, key), context.secret_text(*written, tenant))
        for name in names
        if (found := find(context, tenant, name))
        for key, written in credentials(*found).items()
    )


def classifier_secrets(context: Context, tenant: str, policy: str | None) -> dict[str, SecretRef]:
    """Return the token of a risk policy's classifier, if it has one, by path in a release."""
    given = context.document.risk_policies.get(policy or "")
    if not (policy and given and given.classifier and given.classifier.bearer):
        return {}
    at = ("risk_policies", policy, "classifier", "bearer")
    path = risk.credential_path(tenant, risk.CLASSIFIER, policy)
    return {path: context.secret_text(given.classifier.bearer, at, tenant)}


def webhook_secrets(
    context: Context, notify: Notify, at: KeyPath, path: str, tenant: str = TENANT
) -> dict[str, SecretRef]:
    """Return a webhook's URL under `path` in a release, and any routing key beside it."""
    url = context.secret_url(notify.webhook, (*at, "webhook"), tenant, insecure=notify.insecure)
    if notify.routing_key is None:
        return {path: url}
    key = context.secret_text(notify.routing_key, (*at, "routing_key"), tenant)
    return {path: url, risk.routing_key_path(path): key}


def approver_secrets(context: Context, tenant: str) -> Mapping[str, SecretRef]:
    """Return the approvers' webhooks and tokens, by path in a release."""
    found: dict[str, SecretRef] = {}
    for name, group in context.document.tenants[tenant].approvers.items():
        at = ("tenants", tenant, "approvers", name)
        if group.notify:
            path = risk.webhook_path(tenant, name)
            found |= webhook_secrets(context, group.notify, (*at, "notify"), path, tenant)
        for member, person in group.members.items():
            if person.token:
                token = context.secret_text(person.token, (*at, "members", member, "token"), tenant)
                found[risk.token_path(tenant, name, member)] = token
    return frozen(found.items())
