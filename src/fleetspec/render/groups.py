"""Renders an agent's consistency group."""

from collections.abc import Mapping

from fleetspec.contract import groups
from fleetspec.contract.groups import Embedding, GroupConfig, Prompts, StoreConfig
from fleetspec.render import services
from fleetspec.spec import Agent, git
from fleetspec.spec.context import TENANT
from fleetspec.spec.groups import GroupStore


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
    """Chroma needs none, as hosts speak HTTP to it."""
    types = {store.type for store in group.stores} if group else set()
    return bool(types & {"postgres", "pgvector", "redis"})


def _store(store: GroupStore, tenant: str, artifacts: Mapping[str, str]) -> StoreConfig:
    given, service = store.given, store.service
    prompts = None
    if given.type == "git":
        artifact = artifacts[git.git_key(given, tenant)]
        prompts = Prompts(commit=git.commit_of(artifact), artifact=artifact)
    return StoreConfig(
        name=store.name,
        type=given.type,
        place=given.place or groups.DEFAULT_PLACES.get(given.type, ""),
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
