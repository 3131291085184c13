"""Carries out an operator's control call on this host, within the operator's role and tenants."""

from collections import Counter
from typing import Any

import msgspec
from msgspec.structs import replace

from fleetspec.api.owners import Hosts
from fleetspec.contract import actions, control, metering
from fleetspec.contract.access import Access
from fleetspec.contract.control import Call, Reply, Request
from fleetspec.policy import roles
from fleetspec.relay.rejections import Rejection


async def answer(hosts: Hosts, access: Access, host: str, name: str, body: bytes) -> bytes:
    if (call := roles.CALLS.get(name)) is None:
        raise Rejection("forbidden", "this needs root on the host; use SSH, without FLEETSPEC_URL")
    try:
        request = msgspec.json.decode(body or b"{}", type=call.request)
    except (ValueError, RecursionError) as error:
        raise Rejection("invalid", f"a bad `{name}` request: {error}") from None
    if not access.has_role(least := roles.least_role(name, request)):
        raise Rejection("forbidden", f"this needs the role `{least}`, and yours is `{access.role}`")
    if not all(access.reaches(each.partition("/")[0]) for each in _names_in(request)):
        raise Rejection.for_tenant(access)
    if host != hosts.here:
        if host not in hosts.others:
            raise Rejection("unknown", "there is no such host; see `fleetspec status`")
        return await hosts.control(host, name, body)
    return msgspec.json.encode(await _Narrowing(hosts, access).reply(call, request))


def _names_in(request: object) -> list[str]:
    match request:
        case control.Target():
            return [request.instance]
        case control.CutStep():
            return [*request.cut.members, *request.here]
        case control.Cut():
            return list(request.members) or [""]
        case control.Search() | metering.SpendingQuery():
            return list(request.tenants)
        case control.AuditQuery() if request.tenant is not None:
            return [request.tenant]
    return []


class _Narrowing:
    """Takes from a reply what belongs to other tenants, and from a viewer's the users' data."""

    def __init__(self, hosts: Hosts, access: Access) -> None:
        self._hosts, self._access = hosts, access

    async def reply(self, call: Call[Any, Any], request: Any) -> object:
        if call is control.ACTIONS:
            return await self._actions(request)
        if tenants := self._access.tenants:
            if call in (control.SEARCH, control.SPENDING):
                return await self._ask(call, replace(request, tenants=request.tenants or tenants))
            if call is control.AUDIT:
                return await self._audit(request)
            if call is control.INSTANCES:
                return await self._instances()
            if call is control.STATUS:
                return await self._status()
            if call is control.HEALTH:
                return replace(await self._ask(control.HEALTH, request), handovers={})
        return await self._ask(call, request)

    async def _ask(self, call: Call[Request, Reply], request: Request) -> Reply:
        reply = await self._hosts.control(self._hosts.here, call.name, msgspec.json.encode(request))
        return msgspec.json.decode(reply, type=call.reply)

    def _is_own(self, name: str) -> bool:
        return self._access.reaches(name.partition("/")[0])

    async def _actions(self, query: actions.Query) -> list[actions.Shown]:
        is_wide = self._access.tenants and not (query.id or query.instance)
        queries = [replace(query, instance=t) for t in self._access.tenants] if is_wide else [query]
        found = [shown for each in queries for shown in await self._ask(control.ACTIONS, each)]
        own = [shown for shown in found if self._is_own(shown.action.tenant)]
        return own if self._access.has_role("operator") else [replace(s, intent=None) for s in own]

    async def _audit(self, query: control.AuditQuery) -> list[control.AuditEvent]:
        tenants = self._access.tenants if query.tenant is None else (query.tenant,)
        queries = (replace(query, tenant=tenant) for tenant in tenants)
        events = [event for each in queries for event in await self._ask(control.AUDIT, each)]
        return sorted(events, key=lambda event: event.at)[-query.limit :]

    async def _instances(self) -> list[control.InstanceInfo]:
        found = await self._ask(control.INSTANCES, control.Nothing())
        return [each for each in found if self._is_own(each.tenant)]

    async def _status(self) -> control.HostStatus:
        status = await self._ask(control.STATUS, control.Nothing())
        own = tuple(each for each in status.tenants if self._is_own(each.name))
        starts = tuple(f"{tenant}/" for tenant in self._access.tenants)
        starts += tuple(f"{tenant} has used " for tenant in self._access.tenants)
        crashed = tuple(each for each in status.crashed if self._is_own(each.instance))
        return control.HostStatus(
            host=status.host,
            health=replace(status.health, handovers={}),
            firecracker_version=status.firecracker_version,
            instances=dict(sum((Counter(each.instances) for each in own), Counter())),
            free_bytes=status.free_bytes,
            warnings=tuple(line for line in status.warnings if line.startswith(starts)),
            problems=tuple(line for line in status.problems if line.startswith(starts)),
            tenants=own,
            memory_bytes=status.memory_bytes,
            available_memory_bytes=status.available_memory_bytes,
            canaries=tuple(each for each in status.canaries if self._is_own(each.agent)),
            crashed=crashed,
            crash_looping=sum(each.crash_looping for each in own),
            full_disks=sum(each.full_disks for each in own),
            fleet=status.fleet,
            applied=status.applied,
        )
