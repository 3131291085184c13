"""Creates an instance with an application's settings, within what the spec allows."""

import hashlib
import itertools
import time

from fleetspec.contract import api
from fleetspec.contract.host import AgentConfig, Choices
from fleetspec.scheduler.lifecycle import usage
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.states import Fields
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.storage import new_id

# A fresh template depends on PATH, so each value would need a template of its own.
_RESERVED = ("PATH",)
_COPY_PREFIXES = ("fork-", "drill-", "survey-", "tryout-")


async def prepare(
    manager: InstanceManager, order: api.Order, wanted: api.Creation
) -> tuple[Instance, bool]:
    """Return the instance, and whether it is new. A new one is stored at its first start."""
    registry, tenant = manager.registry, order.tenant
    registry.require_membership()
    agent, key = manager.release.agents.get((tenant, wanted.agent)), wanted.key
    if agent and agent.config.on_demand and not key:
        key = _key_for_here(manager, agent.config, order.receipt.key if order.receipt else new_id())
    if key.startswith(_COPY_PREFIXES):
        raise OperationError("invalid", f"a key may not begin with {key.partition('-')[0]}-")
    if agent and agent.config.per_user and not key:
        raise OperationError("invalid", f"{wanted.agent} is per user, so it needs a `key`")
    try:
        instance = await registry.route(tenant, wanted.agent, key, to_create=True)
    except OperationError as error:
        if error.code != "unknown":
            raise
        raise OperationError.public("misdirected", "there is no such agent or key") from None
    config = (instance.agent.origin or instance.agent).config
    choices = _choices(config, wanted)
    if is_new := not (instance.stored or instance.is_locked):
        usage.require_quota(manager, instance)
        fields = Fields(
            labels=wanted.labels, choices=choices, expires=expiry(config, wanted.lifetime)
        )
        async with manager.lock(instance) as locked:
            await locked.commit_or_retry(**fields)
    elif choices != instance.row.choices or wanted.labels not in ({}, instance.row.labels):
        message = f"the instance {instance.row.id} has that key and other settings"
        raise OperationError("conflict", f"{message}; change or erase it, or use another key")
    return instance, is_new


async def start(manager: InstanceManager, instance: Instance) -> None:
    try:
        async with manager.lease(instance):
            pass
    except OperationError as error:
        if instance.stored:
            what = f"the instance {instance.row.id} exists, but did not start"
            error.for_applications = f"{what}; read its logs, and wake or erase it"
        elif not instance.is_locked:
            instance.erased = True  # A request for its key must not start it after all.
        raise


def expiry(config: AgentConfig, lifetime: int | None, created: float | None = None) -> float | None:
    """`max_lifetime` counts from the instance's creation, and is also the default."""
    if config.on_demand is None:
        if lifetime:
            raise OperationError(
                "invalid", f"{config.name} is not `on_demand`, so it has no lifetime"
            )
        return None
    now, most = time.time(), config.on_demand.max_lifetime
    last = (created or now) + most if most else None
    if lifetime and last and now + lifetime > last:
        message = f"`max_lifetime` leaves the instance {max(0, last - now):.0f} s; ask for less"
        raise OperationError("invalid", message)
    return now + lifetime if lifetime else last


def _choices(config: AgentConfig, wanted: api.Creation) -> Choices | None:
    expiry(config, wanted.lifetime)
    if not (wanted.env or wanted.image or wanted.size):
        return None
    if (allowed := config.on_demand) is None:
        message = f"{config.name} is not `on_demand`, so it takes no `env`, `image` or `size`"
        raise OperationError("invalid", message)
    for what, name, known in (
        ("image", wanted.image, allowed.images),
        ("size", wanted.size, allowed.sizes),
    ):
        if name and name not in known:
            advice = f"choose one of {', '.join(known)}" if known else "leave it out"
            raise OperationError("invalid", f"the spec allows no {what} {name}; {advice}")
    choices = Choices(image=wanted.image, size=wanted.size, env=wanted.env)
    taken = {*allowed.images.get(wanted.image or "", config.boot).env, *config.secrets, *_RESERVED}
    for name, value in wanted.env.items():
        if name in taken or name.startswith("FLEETSPEC_"):
            raise OperationError(
                "invalid", f"the spec or the host sets {name}; take it out of `env`"
            )
        if "\0" in value:
            raise OperationError("invalid", f"the value of {name} holds a NUL; remove it")
    return choices


def _key_for_here(manager: InstanceManager, config: AgentConfig, seed: str) -> str:
    """Return a key whose shard is on this host. The same seed gives the same key."""
    here = manager.release.host.host
    if not (config.per_user and here in config.per_user.owners):
        raise OperationError.public("misdirected", "there is no such agent or key")
    keys = (hashlib.sha256(f"{seed}{n}".encode()).hexdigest()[:24] for n in itertools.count())
    return next(key for key in keys if config.owner(key) == here)
