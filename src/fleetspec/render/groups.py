"""What a host is told of an agent's consistency group, and what a change to that means."""

from collections.abc import Iterator, Mapping

from fleetspec.contract import groups
from fleetspec.contract.groups import Embedding, GroupConfig, Prompts, StoreConfig
from fleetspec.policy import pins
from fleetspec.render import services
from fleetspec.spec import Agent, git
from fleetspec.spec.context import TENANT
from fleetspec.spec.groups import GroupStore

_HOLDS = "(holds its instances until `agent accept`)"


def config(agent: Agent, artifacts: Mapping[str, str]) -> GroupConfig | None:
    if (group := agent.consistency_group) is None:
        return None
    models = group.models
    return GroupConfig(
        consistency=group.consistency,
        stores=tuple(_store(store, agent.tenant, artifacts) for store in agent.stores),
        chat=models.chat,
        embedding=Embedding(**dict(models.embedding)) if models.embedding else None,
    )


def environment(group: GroupConfig | None) -> dict[str, str]:
    if group is None:
        return {}
    given = [store.name for store in group.stores if store.type in (*groups.DATABASES, "git")]
    given += ["models"] * bool(group.chat or group.embedding)
    return {groups.LAYERS_VARIABLE: " ".join(given)} if given else {}


def needs_clients(group: GroupConfig | None) -> bool:
    return group is not None and any(store.type in groups.DATABASES for store in group.stores)


def reasons(old: GroupConfig | None, new: GroupConfig | None) -> Iterator[str]:
    if old is None or new is None:
        yield f"consistency_group {'added' if new else 'removed'}"
        return
    if old.consistency != new.consistency:
        yield f"consistency {old.consistency} -> {new.consistency}"
    for found in pins.differences(pins.declared(old), pins.declared(new)):
        yield f"{found} {_HOLDS}" if found.holds else str(found)
    for name in ("chat", "embedding"):
        if bool(getattr(old, name)) != bool(getattr(new, name)):
            yield f"models: {name} {getattr(new, name) or 'unpinned'}"
    before, after = ({store.name: store for store in group.stores} for group in (old, new))
    for name in before | after:
        if reason := _store_reason(before.get(name), after.get(name)):
            yield f"{name}: {reason}"


def _store_reason(old: StoreConfig | None, new: StoreConfig | None) -> str | None:
    if old is None or new is None or old.type != new.type:
        return f"{old.type if old else 'none'} -> {new.type if new else 'none'}"
    if old.place != new.place:
        return f"{old.place} -> {new.place} {_HOLDS}"
    if old.prompts and new.prompts and not (old.prompts.commit and new.prompts.commit):
        return "another repository or ref, not yet locked" if old != new else None
    keys = [key for key in old.__struct_fields__ if getattr(old, key) != getattr(new, key)]
    return " ".join(key for key in keys if key != "prompts") or None


def _store(store: GroupStore, tenant: str, artifacts: Mapping[str, str]) -> StoreConfig:
    given, service = store.given, store.service
    prompts = None
    if given.type == "git":
        artifact = artifacts[git.git_key(given, tenant)]
        prompts = Prompts(commit=git.commit_of(artifact), artifact=artifact)
    return StoreConfig(
        name=store.name,
        type=given.type,
        place=given.schema_name or given.prefix or groups.DEFAULT_PLACES.get(given.type, ""),
        prompts=prompts,
        url=service.url.replace(TENANT, tenant) if service else "",
        bearer=bool(service and service.bearer),
        headers=tuple(sorted(service.headers)) if service else (),
        plain_headers=tuple(services.plain_headers(service, tenant).items()) if service else (),
        capture=given.capture or (),
        restore=given.restore or (),
        fingerprint=given.fingerprint or (),
        erase=given.erase or (),
    )
