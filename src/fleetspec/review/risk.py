"""Finds where a risk policy became less strict. A doubtful case is reported too."""

import fnmatch
import math
import re
from collections.abc import Callable, Iterator

from fleetspec.contract.risk import TIERS
from fleetspec.policy import globs
from fleetspec.spec.model.policies import Condition, RiskPolicy, RiskRule, Tier

_CHECKPOINTS = ("none", "vm", "group")
_ROLLS_BACK = (None, "rollback")


def lowered(old: RiskPolicy | None, new: RiskPolicy | None) -> Iterator[str]:
    if old is None or old == new:
        return
    if new is None:
        yield "it no longer has a risk policy"
        return
    if old.classifier and not (new.classifier and new.classifier.url == old.classifier.url):
        yield "its classifier is removed or replaced"
    for name in old.tiers.keys() & new.tiers.keys():
        for loss in _lost_precautions(old.tiers[name], new.tiers[name]):
            yield f"the {name} tier {loss}"
    before = [*old.rules, RiskRule(tier=old.default)]
    after = [*new.rules, RiskRule(tier=new.default)]
    highest_first = sorted(enumerate(before), key=lambda entry: -TIERS.index(entry[1].tier))
    reported = set()
    for i, was in highest_first:
        for j, now in enumerate(after):
            # Calls that reach `was` in the old list and `now` in the new one.
            if (
                TIERS.index(now.tier) < TIERS.index(was.tier)
                and _may_overlap(was, now)
                and not any(_catches(earlier, was, now) for earlier in (*before[:i], *after[:j]))
            ):
                calls = _describe(now) or _describe(was) or "calls that match no rule"
                if (j, calls) not in reported:
                    reported.add((j, calls))
                    yield f"{calls}: {was.tier} -> {now.tier}"


def _lost_precautions(old: Tier, new: Tier) -> Iterator[str]:
    if _CHECKPOINTS.index(new.checkpoint) < _CHECKPOINTS.index(old.checkpoint):
        yield f"checkpoints {new.checkpoint}, not {old.checkpoint}"
    if old.approval and not new.approval:
        yield "needs no approval"
    elif old.approval and new.approval and old.approval.by != new.approval.by:
        yield f"is approved by {new.approval.by}, not {old.approval.by}"
    if old.review and not new.review:
        yield "is not reviewed"
    elif old.review and new.review:
        for path in set(old.review.deny_paths) - set(new.review.deny_paths):
            yield f"may change {path}"
        was, now = old.review.max_changed_files, new.review.max_changed_files
        if was is not None and (now is None or now > was):
            yield f"may change more than {was} files"
        if old.review.otherwise in _ROLLS_BACK and new.review.otherwise not in _ROLLS_BACK:
            yield "no longer rolls back a breach"


def _describe(rule: RiskRule) -> str:
    words = [rule.service or rule.kind, rule.method, rule.path, rule.tool and f"tool {rule.tool}"]
    words += [rule.command and f"command {rule.command}", rule.writes and f"writes {rule.writes}"]
    return " ".join(filter(None, [*words, *(f"by {name}" for name in rule.when)]))


def _may_overlap(a: RiskRule, b: RiskRule) -> bool:
    if (a.command and b.writes) or (a.writes and b.command):
        return False
    for one, other in ((a.service, b.service), (_kind(a), _kind(b)), (a.method, b.method)):
        if one and other and one != other:
            return False
    for one, other in ((a.path, b.path), (a.tool, b.tool), (a.writes, b.writes)):
        if one and other and not _globs_may_overlap(one, other):
            return False
    if a.command and b.command and not _globs_may_overlap(*map(_with_bare_form, (a, b))):
        return False
    for name in a.when.keys() & b.when.keys():
        (low, high), (other_low, other_high) = _range(a.when[name]), _range(b.when[name])
        exact = {a.when[name].equals, b.when[name].equals} - {None}
        if high < other_low or other_high < low or len(exact) > 1:
            return False
    return True


def _catches(rule: RiskRule, *both: RiskRule) -> bool:
    """Whether the rule surely matches every call that matches both of the others."""
    return (
        (not rule.service or any(rule.service == other.service for other in both))
        and (not rule.kind or any(rule.kind == _kind(other) for other in both))
        and (not rule.writes or any(_path_covers(rule.writes, other.writes) for other in both))
        and (
            not rule.command
            or any(
                _glob_covers(rule.command, other.command, globs.covers_command) for other in both
            )
        )
        and (not rule.method or any(rule.method == other.method for other in both))
        and (not rule.path or any(_path_covers(rule.path, other.path) for other in both))
        and (
            not rule.tool
            or any(_glob_covers(rule.tool, other.tool, globs.covers_tool) for other in both)
        )
        and all(
            any(_condition_covers(test, other.when.get(name)) for other in both)
            for name, test in rule.when.items()
        )
    )


def _kind(rule: RiskRule) -> str | None:
    return "workspace" if rule.command or rule.writes else rule.kind


def _with_bare_form(rule: RiskRule) -> str:
    return re.sub(r" \*\Z", "*", rule.command or "")


def _stem(glob: str) -> str:
    return re.split(r"[*?\[]", glob, maxsplit=1)[0]


def _globs_may_overlap(a: str, b: str) -> bool:
    if _stem(a) == a or _stem(b) == b:
        pairs = ((a, b), (b, a))
        return any(fnmatch.fnmatchcase(x, y) or globs.covers_path(y, x) for x, y in pairs)
    return _stem(a).startswith(_stem(b)) or _stem(b).startswith(_stem(a))


def _path_covers(wide: str, narrow: str | None) -> bool:
    if narrow and wide.endswith("/**") and wide == f"{_stem(wide)}**":
        return narrow.startswith(_stem(wide))
    if narrow and (wide == narrow or "**" in narrow):
        return wide == narrow
    return _glob_covers(wide, narrow, globs.covers_path)


def _glob_covers(wide: str, narrow: str | None, covers: Callable[[str, str], bool]) -> bool:
    if narrow is None:
        return False
    is_simple = _stem(narrow) == narrow or wide == f"{_stem(wide)}*"
    return wide == narrow or (is_simple and covers(wide, narrow))


def _range(test: Condition) -> tuple[float, float]:
    return -math.inf if test.min is None else test.min, math.inf if test.max is None else test.max


def _condition_covers(wide: Condition, narrow: Condition | None) -> bool:
    if narrow is None or wide.equals not in (None, narrow.equals):
        return False
    return _range(wide)[0] <= _range(narrow)[0] and _range(narrow)[1] <= _range(wide)[1]
