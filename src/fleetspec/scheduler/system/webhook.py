"""One attempt to deliver a message to a webhook."""

from dataclasses import dataclass, field

import aiohttp
from yarl import URL

from fleetspec.contract.risk import WebhookFormat
from fleetspec.policy import webhooks

_TIMEOUT = aiohttp.ClientTimeout(total=15)


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)
    format: WebhookFormat = "slack"
    routing_key: str = field(repr=False, default="")

    async def post(self, message: webhooks.Message) -> str | None:
        """Return why the delivery failed, or None if it succeeded."""
        body = webhooks.body(self.format, message, self.routing_key)
        try:
            url = URL(self.url)
            if self.format == "discord":
                url = url.update_query(wait="true")  # Otherwise it reports no failure to post.
            async with aiohttp.request("POST", url, json=body, timeout=_TIMEOUT) as response:
                if response.method != "POST":
                    return "a redirect dropped the message"
                return None if 200 <= response.status < 300 else f"status {response.status}"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return type(error).__name__  # Its text would hold the URL, which is a secret.
