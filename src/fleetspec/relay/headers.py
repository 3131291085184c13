"""Which headers pass between a caller and an agent."""

import functools
import re

from aiohttp import hdrs
from aiohttp.http import RawResponseMessage
from multidict import CIMultiDict, CIMultiDictProxy

# fleetspec's own are dropped both ways, so that an agent cannot speak as the ingress.
_DROPPED = re.compile(
    r"connection|expect|keep-alive|te|trailer|transfer-encoding|upgrade|fleetspec-.*", re.IGNORECASE
)
# With these, an agent could have a proxy fetch another user's reply or a file, or cache its own.
_COMMANDS_A_PROXY = re.compile(
    r"x-accel-(?!buffering\Z).*|x-(sendfile|lighttpd-|litespeed-|reproxy-|envoy-).*|fly-replay.*"
    r"|(surrogate|edge|(.*-)?cdn-cache)-control"
)
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\n-\x1f\x7f]")


def passed_on(fields: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    kept = CIMultiDict([field for field in fields.items() if not _DROPPED.fullmatch(field[0])])
    for named in fields.getall(hdrs.CONNECTION, ()):
        for name in named.split(","):
            kept.popall(name.strip(), None)
    return kept


def of_reply(reply: RawResponseMessage) -> CIMultiDict[str]:
    """Return the headers that a caller gets, or raise ValueError for a reply that is not valid.

    The caller's connection may next carry another user's reply, so a guest must not be able to
    blur where its own ends. aiohttp's parser is lenient with replies.
    """
    kept = passed_on(reply.headers)
    for name in [name for name in kept if _commands_a_proxy(name)]:
        kept.popall(name, None)
    framings = len(kept.getall(hdrs.CONTENT_LENGTH, ())) + (hdrs.TRANSFER_ENCODING in reply.headers)
    is_status = reply.code == 101 or 200 <= reply.code <= 599
    if not is_status or framings > 1 or _CONTROL_CHARACTER.search("".join(kept.values())):
        raise ValueError("its reply is not valid HTTP")
    kept.setdefault(hdrs.SERVER, "fleetspec")
    return kept


@functools.lru_cache(maxsize=256)
def _commands_a_proxy(name: str) -> bool:
    if not _NAME.fullmatch(name):
        raise ValueError("its reply is not valid HTTP")
    return bool(_COMMANDS_A_PROXY.fullmatch(name.lower().replace("_", "-")))
