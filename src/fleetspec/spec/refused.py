"""The keys that are valid, but that hosts do not carry out. Ignoring one would be worse."""

import functools
from collections.abc import Iterator

from fleetspec.spec.context import INSTANCE
from fleetspec.spec.groups import named_stores
from fleetspec.spec.model.base import Section, pending_keys
from fleetspec.spec.model.document import Document
from fleetspec.spec.model.tenants import Service
from fleetspec.spec.problems import Problem
from fleetspec.spec.tree import KeyPath, Source

_pending_keys = functools.cache(pending_keys)


def refused_keys(document: Document, source: Source) -> tuple[Problem, ...]:
    problems = [
        Problem(
            source.position(*path),
            f"`{'.'.join(map(str, path))}`{detail} is not carried out by this version of "
            "fleetspec; remove it to plan or apply",
        )
        for path, detail in _refused(document)
    ]
    problems += [
        Problem(
            source.position("tenants", name, "clients"),
            f"the clients of {name} have no door to call at; add `ingress`, or remove them",
        )
        for name, tenant in document.tenants.items()
        if tenant.clients and not document.ingress
    ]
    return tuple(sorted(problems))


def _refused(document: Document) -> Iterator[tuple[KeyPath, str]]:
    groups = document.consistency_groups.values()
    read = {store.service for group in groups for _, _, store in named_stores(group)}
    for at, section in _sections(document):
        if isinstance(section, Service) and at[-1] not in read:
            yield at, ", which no consistency group reads,"
            continue
        for key in _pending_keys(type(section)):
            if getattr(section, key) not in (None, (), {}):
                yield (*at, key), ""
        for name, value in vars(section).get("env", {}).items():
            if INSTANCE in value:
                yield (*at, "env", name), f" with {INSTANCE}"
    for name, host in document.hosts.items():
        if host.state != "active":
            yield ("hosts", name, "state"), f" as {host.state}"


def _sections(document: Document) -> Iterator[tuple[KeyPath, Section]]:
    yield (), document
    for name, image in document.images.items():
        yield ("images", name), image
    for name, service in document.services.items():
        yield ("services", name), service
    for name, blueprint in document.blueprints.items():
        yield ("blueprints", name), blueprint
    for name, tenant in document.tenants.items():
        yield ("tenants", name), tenant
        for service_name, service in tenant.services.items():
            yield ("tenants", name, "services", service_name), service
        if tenant.budget:
            yield ("tenants", name, "budget"), tenant.budget
        for agent_name, agent in tenant.agents.items():
            yield ("tenants", name, "agents", agent_name), agent
