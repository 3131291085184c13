"""The console's files and their headers, for the ingress and for `fleetspec console`."""

from pathlib import Path
from typing import NamedTuple

from fleetspec.contract import actions

PATH = "/console"

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# With Trusted Types required and no policy for them, no script can turn text into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "frame-ancestors 'none'; form-action 'none'; base-uri 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class File(NamedTuple):
    content: bytes
    headers: dict[str, str]


def _read(path: Path) -> File:
    kind = {"Content-Type": f"{_TYPES[path.suffix]}; charset=utf-8"}
    return File(path.read_bytes(), _HEADERS | kind)


# They are read at the import, while the ingress is still root.
_STATIC = Path(__file__).with_name("static")
_FILES = {f"{PATH}/{p.name}": _read(p) for p in _STATIC.iterdir() if p.suffix in (".css", ".js")}
_FILES |= dict.fromkeys((PATH, actions.PAGE_PATH), _read(_STATIC / "index.html"))


def find(path: str) -> File | None:
    return _FILES.get(path)
