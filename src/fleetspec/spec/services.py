"""Settles an agent's services and a tenant's approvers, with their secrets."""

from collections.abc import Iterable, Mapping

from fleetspec.contract import risk
from fleetspec.spec.context import TENANT, Context, frozen
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.tenants import Notify, Service
from fleetspec.spec.secrets import SecretRef
from fleetspec.spec.tree import KeyPath


def find(context: Context, tenant: str, name: str) -> tuple[Service, KeyPath] | None:
    """With the place where it is defined."""
    if service := context.document.tenants[tenant].services.get(name):
        return service, ("tenants", tenant, "services", name)
    service = context.document.services.get(name)
    return (service, ("services", name)) if service else None


def credentials(service: Service, at: KeyPath) -> dict[str, tuple[Secret, KeyPath]]:
    """By the ends of their files' names: `bearer` or OAuth's, then `header-0` and so on."""
    written = {"bearer": (service.bearer, (*at, "bearer"))} if service.bearer else {}
    for key in ("client_secret", "refresh_token") if service.oauth else ():
        if secret := getattr(service.oauth, key):
            written[key] = (secret, (*at, "oauth", key))
    return written | {
        f"header-{number}": (secret, (*at, "headers", header))
        for number, (header, secret) in enumerate(sorted(service.headers.items()))
    }


def service_secrets(context: Context, tenant: str, names: Iterable[str]) -> Mapping[str, SecretRef]:
    """By their paths in a release."""
    return frozen(
        (risk.credential_path(tenant, name, key), context.secret(*written, tenant, is_text=True))
        for name in names
        if (found := find(context, tenant, name))
        for key, written in credentials(*found).items()
    )


def routing_key(
    context: Context, notify: Notify, at: KeyPath, tenant: str = TENANT
) -> SecretRef | None:
    if notify.routing_key is None:
        return None
    return context.secret(notify.routing_key, (*at, "routing_key"), tenant, is_text=True)


def approver_secrets(context: Context, tenant: str) -> Mapping[str, SecretRef]:
    """By their paths in a release."""
    found = {}
    for name, group in context.document.tenants[tenant].approvers.items():
        at = ("tenants", tenant, "approvers", name)
        if notify := group.notify:
            found[risk.webhook_path(tenant, name)] = context.secret(
                notify.webhook, (*at, "notify"), tenant, needs_tls=not notify.insecure, is_text=True
            )
            if key := routing_key(context, notify, (*at, "notify"), tenant):
                found[risk.routing_key_path(risk.webhook_path(tenant, name))] = key
        for member, person in group.members.items():
            if person.token:
                place = (*at, "members", member, "token")
                found[risk.token_path(tenant, name, member)] = context.secret(
                    person.token, place, tenant, is_text=True
                )
    return frozen(found.items())
