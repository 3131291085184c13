"""Which tier a call is in. A doubt can raise its tier, and never lowers it."""

import enum
import functools
import re
from decimal import Decimal
from fnmatch import fnmatchcase
from urllib.parse import unquote

from fleetspec.contract.actions import Intent
from fleetspec.contract.risk import TIERS, Condition, RiskPolicy, Rule, Tier, TierName
from fleetspec.policy import arguments, intents

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?")


class _Match(enum.IntEnum):
    NO = 0
    MAYBE = 1  # it depends on how the service reads the call
    YES = 2


def classify(policy: RiskPolicy, intent: Intent) -> TierName:
    """The first rule that surely matches, or the highest that may match before it."""
    if intents.is_upkeep(intent):
        return "low"
    found = functools.cache(lambda: arguments.of(intent))
    possible: list[TierName] = []
    for rule in policy.rules:
        match = _matches_place(rule, intent)
        for name, condition in rule.when.items() if not intent.unreadable else ():
            match = match and min(match, _meets(condition, name, found()))
        if match:
            possible.append(rule.tier)
        if match == _Match.YES:
            return max(possible, key=TIERS.index)
    possible.append(policy.default)
    return max(possible, key=TIERS.index)


def precautions(policy: RiskPolicy, intent: Intent, tier: TierName) -> Tier:
    return Tier() if intents.is_upkeep(intent) else policy.tiers[tier]


def is_plain(policy: RiskPolicy, intent: Intent, tier: TierName) -> bool:
    """Whether it needs no ledger: it has no precaution, and a repeat does no harm."""
    reads = intent.kind in ("model", "guest") or intent.method in ("GET", "HEAD", "OPTIONS")
    harmless = reads or intents.is_upkeep(intent)
    return tier == "low" and harmless and precautions(policy, intent, tier) == Tier()


def _matches_place(rule: Rule, intent: Intent) -> _Match:
    if rule.service not in (None, intent.service) or (rule.kind not in (None, intent.kind)):
        return _Match.NO
    has_tool, has_path = intent.kind in ("mcp", "guest"), intent.kind != "guest"
    if (rule.tool and not has_tool) or ((rule.path or rule.method) and not has_path):
        return _Match.NO
    if intent.unreadable:
        return _Match.MAYBE
    if rule.method not in (None, intent.method):
        # Many servers answer HEAD by running GET.
        return _Match.MAYBE if (rule.method, intent.method) == ("GET", "HEAD") else _Match.NO
    return min(_fits(rule.path, unquote(intent.path or "/")), _fits(rule.tool, intent.tool or ""))


def _fits(glob: str | None, text: str) -> _Match:
    if glob is None or fnmatchcase(text, unquote(glob)):
        return _Match.YES
    loose, pattern = text.strip().rstrip("/").casefold(), unquote(glob).casefold()
    # Also with no suffix, which some servers take for a format.
    spellings = (loose, f"{loose}/", re.sub(r"\.\w+\Z", "", loose))
    return _Match.MAYBE if any(fnmatchcase(one, pattern) for one in spellings) else _Match.NO


def _meets(condition: Condition, name: str, found: arguments.Arguments) -> _Match:
    if found.opaque:
        return _Match.MAYBE
    readings = found.named(name)
    verdicts = {_passes(condition, value) for _, value in readings}
    if verdicts <= {_Match.NO}:
        return _Match.NO
    # A service that takes its arguments from the body would not see one in the query.
    sure = found._replace(query=()).named(name) if found.body is not None else readings
    return _Match.YES if verdicts == {_Match.YES} and any(e for e, _ in sure) else _Match.MAYBE


def _passes(condition: Condition, value: object) -> _Match:
    number = Decimal(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value
    match = _Match.YES
    if condition.equals is not None:
        match = _equals(condition.equals, value, number)
    if condition.min is None and condition.max is None:
        return match
    if not isinstance(number, Decimal):
        return min(match, _Match.MAYBE)
    too_low = condition.min is not None and number < Decimal(str(condition.min))
    too_high = condition.max is not None and number > Decimal(str(condition.max))
    return _Match.NO if too_low or too_high else match


def _equals(wanted: str, value: object, number: object) -> _Match:
    if isinstance(value, list):
        return _Match.MAYBE
    text = value if isinstance(value, str) else arguments.canonical(value)
    same_number = _NUMBER.fullmatch(wanted) and isinstance(number, Decimal)
    if text == wanted or (same_number and number == Decimal(wanted)):
        return _Match.YES
    return _Match.MAYBE if text.strip().casefold() == wanted.casefold() else _Match.NO
