"""Tells the fleet's webhook about what needs an operator."""

import asyncio
import logging

from fleetspec.policy.webhooks import Message
from fleetspec.scheduler.system.release import Release
from fleetspec.scheduler.telemetry.pseudonyms import Pseudonyms

log = logging.getLogger(__name__)

WHOLE_HOST = "-"  # in place of an instance
_PAUSES = (0, 2, 10, 60)


class Alerts:
    def __init__(self, pseudonyms: Pseudonyms) -> None:
        self._pseudonyms = pseudonyms
        self.undelivered: str | None = None
        self.unannounced: dict[str, str] = {}  # why each action's approvers are not yet told

    async def send(self, release: Release, event: str, instance: str, detail: str) -> None:
        if release.alert_webhook is None:
            return
        message = self.message(release, event, instance, detail)
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            failure = await release.alert_webhook.post(message)
            if failure is None:
                self.undelivered = None
                return
            self.undelivered = f"an alert was not delivered ({failure}); check `alerts.webhook`"
        log.error("%s", self.undelivered)

    def message(self, release: Release, event: str, instance: str, detail: str) -> Message:
        """The message names a per-user instance by its id."""
        config = release.host
        detail = self._pseudonyms.conceal(detail, instance)
        instance = self._pseudonyms.alias(instance)
        source = f"{config.fleet}/{config.host}"
        about = "" if instance == WHOLE_HOST else f"{instance}: "
        place = {"fleet": config.fleet, "host": config.host, "instance": instance}
        fields = place | {"event": event, "detail": detail}
        return Message(f"{source}: {about}{event}: {detail}", source, fields)
