"""Whether what an action changed on a disk is within its tier's limits."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from fleetspec.contract.risk import Review


def breach(limits: Review, changed: Mapping[str, str]) -> str | None:
    """`changed` describes each path as a survey does: a directory starts with `dr` or `d-`."""
    files = {path for path, text in changed.items() if not text.startswith(("dr", "d-"))}
    for glob in limits.deny_paths:
        fixed = re.split(r"[*?\[]", glob, maxsplit=1)[0]
        for path in sorted(changed, key=lambda path: (path not in files, path)):
            # Removing or replacing a directory shows as a change of it alone.
            holds_them = fixed.startswith(f"{path}/") and (path in files or fixed == f"{path}/")
            if holds_them or fnmatchcase(path, glob):
                return f"it changed {path[:200]}, against `deny_paths` {glob}"
    if limits.max_changed_files is not None and len(files) > limits.max_changed_files:
        return f"it changed {len(files)} files, over `max_changed_files` {limits.max_changed_files}"
    return None
