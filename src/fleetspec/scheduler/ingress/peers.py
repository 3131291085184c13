"""Puts a question to another host's scheduler, through that host's ingress."""

import aiohttp
import msgspec
from yarl import URL

from fleetspec.contract.ingress import PEER_HEADER
from fleetspec.contract.transit import PEER_PATH, PeerAnswer, PeerQuestion
from fleetspec.relay.tls import trusting
from fleetspec.scheduler.ingress import tls
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError


async def ask(manager: InstanceManager, host: str, question: PeerQuestion) -> PeerAnswer:
    """The caller sets the timeout. In a rotation, the other host may have only one of the keys."""
    release, tenant = manager.release, question.tenant
    if (peers := release.host.peers) and host in peers.addresses:
        url = URL.build(scheme="https", host=peers.addresses[host], port=peers.port, path=PEER_PATH)
        for identity in map(tls.peer_identity, release.peer_keys.get(tenant, ())):
            try:
                async with aiohttp.request(
                    "POST",
                    url.with_query(tenant=tenant),
                    data=msgspec.json.encode(question),
                    headers={PEER_HEADER: identity.token},
                    ssl=trusting(identity.certificate),
                    server_hostname=identity.name,
                    allow_redirects=False,
                    raise_for_status=True,
                ) as reply:
                    return msgspec.json.decode(await reply.read(), type=PeerAnswer)
            except (aiohttp.ClientError, OSError, ValueError):
                continue
    raise OperationError("unavailable", f"the host {host} did not answer")
