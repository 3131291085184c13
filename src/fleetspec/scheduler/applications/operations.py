"""One method for each operation of contract/api.py that acts on one instance."""

import msgspec
from msgspec import UNSET

from fleetspec.contract import api, cursors
from fleetspec.scheduler.applications import copies, creation, lists, views
from fleetspec.scheduler.applications.sandboxes import SandboxOperations
from fleetspec.scheduler.lifecycle import activity, agent_output, checkpoints
from fleetspec.scheduler.lifecycle.states import Fields
from fleetspec.scheduler.system.errors import OperationError


class Operations(SandboxOperations):
    def view(self) -> api.Instance:
        return views.instance(self.manager, self.instance.row)

    async def read(self, _: api.Input) -> api.Instance:
        return self.view()

    async def update(self, update: api.Update) -> api.Instance:
        manager, instance, fields = self.manager, self.instance, Fields()
        if update.labels is not UNSET:
            fields["labels"] = update.labels
        if update.lifetime is not UNSET:
            config, created = instance.agent.config, instance.row.created
            fields["expires"] = creation.expiry(config, update.lifetime, created)
        async with manager.lock(instance) as locked:
            if fields:
                async with manager.audit.operation(instance, "update") as entry:
                    entry.detail = " ".join(fields)
                    await locked.commit_or_retry(**fields)
        return self.view()

    async def sleep(self, _: api.Input) -> api.Instance:
        await self.manager.sleep(self.instance)
        return self.view()

    async def wake(self, _: api.Input) -> api.Instance:
        async with self.manager.lease(self.instance):
            return self.view()

    async def fork(self, wanted: api.NewFork) -> api.Instance:
        (fork,) = await copies.fork(self.manager, self.instance, checkpoint=wanted.checkpoint)
        return views.instance(self.manager, fork.row)

    async def checkpoint(self, wanted: api.NewCheckpoint) -> api.Checkpoint:
        info = await copies.checkpoint(self.manager, self.instance, "asked", wanted.name)
        return views.checkpoint(info)

    async def list_checkpoints(self, page: api.Page) -> api.Checkpoints:
        return lists.checkpoints(self.manager, self.instance, page)

    async def delete_checkpoint(self, choice: api.CheckpointChoice) -> api.Checkpoint:
        info = await copies.delete_checkpoint(self.manager, self.instance, choice.checkpoint)
        return views.checkpoint(info)

    async def restore(self, choice: api.CheckpointChoice) -> api.Restored:
        manager, instance = self.manager, self.instance
        instance.refuse_if_quarantined()
        info = checkpoints.find(manager, instance, choice.checkpoint).info
        if info.cut:
            message = f"{choice.checkpoint} is part of a cut, which only an operator restores"
            raise OperationError("conflict", message)
        _, undo, _ = await manager.restore(instance, info.id, partial=False, allow_disk_only=False)
        return api.Restored(**msgspec.structs.asdict(self.view()), undo=undo)

    async def erasable(self, _: api.Input) -> api.Named:
        instance = self.instance
        instance.refuse_if_quarantined()
        instance.refuse_if_protected()
        return api.Named(agent=instance.row.agent, key=instance.row.key)

    async def erase(self, erasure: api.Erasure) -> bool:
        await self.erasable(erasure)
        return not (await self.manager.erase(self.instance)).unreached and erasure.copies_are_gone

    async def logs(self, position: api.LogPosition) -> api.Log:
        instance = self.instance
        after = lists.position(position.cursor, api.LogCursor) if position.cursor else ""
        await activity.collect_log(self.manager, instance)
        read = instance.log.read(after)
        text = agent_output.masked(instance.declared, read.text)
        return api.Log(text=text, cursor=cursors.encode(read.cursor))

    async def usage(self, period: api.Since) -> api.InstanceUsage:
        metering, row = self.manager.metering, self.instance.row
        await metering.write()
        since = max(period.since, row.created)
        awake, wakes = await metering.meter.use_of_instance(row.id, since)
        return api.InstanceUsage(awake_seconds=awake, wakes=wakes, stored_bytes=row.stored_bytes)

    async def list_actions(self, page: api.Page) -> api.Actions:
        return lists.actions(self.manager, self.instance, page)
