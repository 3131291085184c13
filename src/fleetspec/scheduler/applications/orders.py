"""Carries out the orders of the API: finds the instance, and makes each change once."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec

from fleetspec.contract import api, control, orders, sandboxes, users
from fleetspec.contract.api import Answer, Order
from fleetspec.contract.sandboxes import NewSandbox
from fleetspec.scheduler.applications import creation, events, lists
from fleetspec.scheduler.applications import sandboxes as sandbox_operations
from fleetspec.scheduler.applications.operations import Operations
from fleetspec.scheduler.applications.receipts import Receipts
from fleetspec.scheduler.lifecycle import usage
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import instance_name
from fleetspec.scheduler.system.errors import OperationError

# To repeat one of these after a crash could make a second copy, or undo later work.
_NOT_REPEATABLE = (api.FORK, api.CHECKPOINT, api.RESTORE, sandboxes.CREATE)
_CREATING = (api.FORK, api.CHECKPOINT)


class Orders:
    def __init__(
        self,
        manager: InstanceManager,
        erase_copies: Callable[[control.Target], Awaitable[control.Erased]],
    ) -> None:
        self._manager, self._erase_copies = manager, erase_copies
        self._receipts = Receipts(manager)

    async def carry_out(self, order: Order) -> Answer:
        manager, operation = self._manager, orders.OPERATIONS[order.operation]
        body = msgspec.json.decode(order.body, type=operation.body)
        agent = body.agent if isinstance(body, api.Creation | api.Named) else ""
        is_fork = isinstance(body, NewSandbox) and body.checkpoint
        if agent and order.agents and agent not in order.agents and not is_fork:
            raise OperationError("unknown", "there is no such agent")
        match operation:
            case api.LIST:
                return _answer(lists.instances(manager, order, body))
            case api.EVENTS:
                return _answer(await events.following(manager, order, body.after))
            case api.TENANT_USAGE:
                return _answer(usage.of(manager, order.tenant))
            case api.LOCATE:
                return _answer(await self._has(order, body))
            case api.ERASE_COPIES:
                name = instance_name(order.tenant, body.agent, body.key)
                return _answer(
                    not (await self._erase_copies(control.Target(instance=name))).unreached
                )
            case api.CREATE:
                return await self._create(order, body)
            case sandboxes.CREATE if not body.checkpoint:
                return await self._create_sandbox(order, body)
            case sandboxes.SEARCH:
                return _answer(await sandbox_operations.search(manager, order, body))
            case api.ERASABLE if self._receipts.has(order.receipt):
                return _answer(None)
        if operation.permission in ("read", None) or operation is api.ERASABLE:
            return _answer(await getattr(await self._find(order), operation.name)(body))
        return await self._change(order, operation, body)

    async def _find(self, order: Order) -> Operations:
        try:
            instance = await self._manager.registry.by_id(
                order.tenant, order.agents, order.instance
            )
        except OperationError as error:
            if error.code != "unknown":
                raise
            raise OperationError("misdirected", str(error)) from None  # Another host may have it.
        return Operations(self._manager, instance)

    async def _has(self, order: Order, named: api.Named) -> bool:
        manager = self._manager
        manager.registry.require_membership()
        if self._receipts.has(order.receipt):
            return True
        wanted = (named.agent, named.key, "" if named.agent else order.instance)
        await manager.registry.await_arrival(order.tenant, *wanted)
        if named.agent:
            agent, here = (
                manager.release.agents.get((order.tenant, named.agent)),
                manager.release.host,
            )
            row = manager.database.named(order.tenant, named.agent, named.key)
            if row or users.is_fork_key(named.key):
                return bool(agent and row)
            return bool(agent and agent.config.declares(named.key, here.host))
        return bool(manager.registry.with_id(order.tenant, order.agents, order.instance))

    async def _change(
        self, order: Order, operation: api.Operation[api.Body, api.Reply], body: api.Body
    ) -> Answer:
        async def work() -> tuple[str, Answer]:
            reply = await getattr(found or await self._find(order), operation.name)(body)
            status = 201 if operation in _CREATING else 200
            return "" if operation is api.ERASE else order.instance, _answer(reply, status)

        # A repeat needs no instance, which its first request may have erased.
        found = (
            None if self._receipts.has(order.receipt) and order.wait else await self._find(order)
        )
        is_repeatable = operation not in _NOT_REPEATABLE
        result = self._receipts.begin(order.receipt, work, is_repeatable=is_repeatable)
        if found and not order.wait:
            return _answer(found.view(), 202)
        return await asyncio.shield(result)

    async def _create(self, order: Order, wanted: api.Creation) -> Answer:
        async def work() -> tuple[str, Answer]:
            instance, is_new = prepared or await creation.prepare(self._manager, order, wanted)
            await creation.start(self._manager, instance)
            view = Operations(self._manager, instance).view()
            return instance.row.id, _answer(view, 201 if is_new else 200)

        is_repeat = self._receipts.has(order.receipt) and order.wait
        prepared = None if is_repeat else await creation.prepare(self._manager, order, wanted)
        result = self._receipts.begin(order.receipt, work, is_repeatable=True)
        if prepared and not order.wait:
            return _answer(Operations(self._manager, prepared[0]).view(), 202)
        return await asyncio.shield(result)

    async def _create_sandbox(self, order: Order, wanted: NewSandbox) -> Answer:
        async def work() -> tuple[str, Answer]:
            view = await sandbox_operations.create(self._manager, order, wanted)
            return view.id, _answer(view, 201)

        return await asyncio.shield(self._receipts.begin(order.receipt, work, is_repeatable=True))


def _answer(reply: object, status: int = 200) -> Answer:
    return Answer(status=status, body=msgspec.json.encode(reply))
