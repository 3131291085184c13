"""Finds the risk rules that no call can match."""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from fleetspec.policy import globs, intents
from fleetspec.spec.context import TENANT
from fleetspec.spec.model.policies import RiskRule

_SERVICES = ("http", "model", "mcp")
_PATH_FAULTS = (
    (r"\A[^/*]", "its `path` is what follows the service's URL; begin it with `/`"),
    (r"\{.*\}|/:\w|<.*>", "its `path` is a glob, not a template; write `*` for a segment"),
    (r"\?.*=", "its `path` has a query; test the query under `when`"),
    (r"//|/\.\.?(/|\Z)", "its `path` has an empty, `.` or `..` segment; remove it"),
)


def cause(
    rule: RiskRule, earlier: Sequence[RiskRule], services: Sequence[tuple[str, str]]
) -> str | None:
    """Return why the rule never matches, if so. `services` has the (kind, URL) of its services."""
    for pattern, fault in _PATH_FAULTS if rule.path else ():
        if re.search(pattern, (rule.path or "").replace(TENANT, "tenant")):
            return fault
    if rule.command and rule.writes:
        return "a step is either a `command` or one that `writes`; make two rules"
    if rule.writes and not rule.writes.startswith(("/", "*")):
        return "its `writes` is matched against absolute paths; begin it with `/` or `/**/`"
    if rule.command and re.search(r"[;|<>]|&&|\A\s|\s\s|\s\Z", rule.command):
        return "its `command` is matched against one simple command; write each in its own rule"
    if rule.tool and "/" in rule.tool and intents.UPKEEP.fullmatch(rule.tool):
        return f"MCP's `{rule.tool}` is always free; remove the rule"
    for name, test in rule.when.items():
        if test.min is not None and test.max is not None and test.min > test.max:
            return f"the `min` of `{name}` is above its `max`; swap them"
    for number, other in enumerate(earlier, 1):
        if _hides(other, rule):
            return f"rule {number} takes all its calls; move it above that rule, or remove it"
    return _wrong_kind(rule, services) or _repeated_base(rule, services)


def _wrong_kind(rule: RiskRule, services: Sequence[tuple[str, str]]) -> str | None:
    kinds = set(_SERVICES) if rule.service else {*_SERVICES, "guest", "workspace"}
    if rule.service and services:
        kinds = {kind for kind, _ in services}
    # Every call to an MCP service has the path `/`.
    fits_root = rule.path and globs.covers_path(rule.path, "/")
    needs = {
        "kind": rule.kind and {rule.kind},
        "tool": rule.tool and {"mcp", "guest"},
        "command": rule.command and {"workspace"},
        "writes": rule.writes and {"workspace"},
        "method": rule.method and {"http", "model", "mcp"},
        "path": rule.path and {"http", "model", *(["mcp"] if fits_root else [])},
    }
    for key, allowed in needs.items():
        if allowed and not kinds & allowed:
            return f"its `{key}` fits no call of the kind {' or '.join(sorted(kinds))}; remove it"
        kinds &= allowed or kinds
    return None


def _repeated_base(rule: RiskRule, services: Sequence[tuple[str, str]]) -> str | None:
    urls = (url for kind, url in services if kind != "mcp" and rule.kind in (None, kind))
    repeated = [_overlap(url, rule.path or "") for url in urls]
    if repeated and all(repeated):
        return f"its `path` is what follows the service's URL; leave out `{repeated[0]}`"
    return None


def _overlap(url: str, path: str) -> str | None:
    """Return the end of the URL's path with which `path` begins."""
    base = urlsplit(url).path.rstrip("/")
    ends = (base[index:] for index, letter in enumerate(base) if letter == "/")
    return next((end for end in ends if path.startswith(f"{end}/")), None)


def _hides(first: RiskRule, later: RiskRule) -> bool:
    for key in ("service", "kind", "method"):
        if getattr(first, key) not in (None, getattr(later, key)):
            return False
    for wide, narrow, covers in (
        (first.path, later.path, globs.covers_path),
        (first.tool, later.tool, globs.covers_tool),
        (first.command, later.command, globs.covers_command),
        (first.writes, later.writes, globs.covers_path),
    ):
        is_literal = narrow and not re.search(r"[*?\[]", narrow)
        if wide and wide != narrow and not (is_literal and covers(wide, narrow or "")):
            return False
    return not first.when
