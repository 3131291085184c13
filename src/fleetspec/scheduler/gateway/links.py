"""Rewrites the URLs in a reply's headers, so that those of the service lead to the gateway."""

import re
from urllib.parse import urljoin, urlsplit, urlunsplit

from yarl import URL

_ONE_URL = {"location", "content-location", "operation-location", "azure-asyncoperation"}
_TARGET_OR_QUOTED = re.compile(r'<([^<>]*)>|"(?:[^"\\]|\\.)*"?')


def rewritten(name: str, value: str, *, requested: str, service: str, door: str) -> str:
    """Return the header's value, with `door` in place of the URL `service`."""

    def moved(reference: str) -> str:
        try:
            url, base = urljoin(requested, reference), URL(service)
            target, parts, root = URL(url), urlsplit(url), base.raw_path.rstrip("/")
            origins = {(each.scheme, each.host, each.port) for each in (target, base)}
        except ValueError:
            return reference
        if len(origins) > 1 or not f"{parts.path}/".startswith(f"{root}/"):
            return url
        return urlunsplit(("", "", door + parts.path[len(root) :], parts.query, parts.fragment))

    def link(match: re.Match[str]) -> str:
        return match[0] if match[1] is None else f"<{moved(match[1])}>"

    if name.lower() == "link":
        return _TARGET_OR_QUOTED.sub(link, value)
    return moved(value) if name.lower() in _ONE_URL else value
