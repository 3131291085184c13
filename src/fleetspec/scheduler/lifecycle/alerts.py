"""Tells the fleet's webhook about what needs an operator."""

import asyncio
import logging
from collections.abc import AsyncIterator

import aiohttp

from fleetspec.scheduler.lifecycle.pseudonyms import Pseudonyms
from fleetspec.scheduler.system.release import Release

log = logging.getLogger(__name__)

WHOLE_HOST = "-"  # in place of an instance
_PAUSES = (0, 2, 10, 60)


class Alerts:
    def __init__(self, pseudonyms: Pseudonyms) -> None:
        self._pseudonyms = pseudonyms
        self.undelivered: str | None = None

    async def send(self, release: Release, event: str, instance: str, detail: str) -> None:
        if release.alert_webhook is None:
            return
        body = self.message(release, event, instance, detail)
        async for failure in attempts(release.alert_webhook, body):
            self.undelivered = (
                failure and f"an alert was not delivered ({failure}); check `alerts.webhook`"
            )
        if self.undelivered:
            log.error("%s", self.undelivered)

    def message(
        self, release: Release, event: str, instance: str, detail: str
    ) -> dict[str, object]:
        """The body for a webhook. It names a per-user instance by its id."""
        config = release.host
        detail = self._pseudonyms.conceal(detail, instance)
        instance = self._pseudonyms.alias(instance)
        # Chat services show `text`, and take these characters for markup and mentions.
        about = "" if instance == WHOLE_HOST else f"{instance}: "
        text = f"{config.fleet}/{config.host}: {about}{event}: {detail}"
        return {
            "text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
            "fleet": config.fleet,
            "host": config.host,
            "instance": instance,
            "event": event,
            "detail": detail,
        }


async def attempts(url: str, body: dict[str, object]) -> AsyncIterator[str | None]:
    """Why each failed, and None for the one that did not."""
    for pause in _PAUSES:
        await asyncio.sleep(pause)
        yield (failure := await _post(url, body))
        if failure is None:
            return


async def _post(url: str, body: dict[str, object]) -> str | None:
    try:
        timeout = aiohttp.ClientTimeout(total=15)
        async with aiohttp.request("POST", url, json=body, timeout=timeout) as response:
            return None if response.ok else f"status {response.status}"
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        return type(error).__name__  # its text would hold the URL, which is a secret
