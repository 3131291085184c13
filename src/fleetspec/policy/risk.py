"""Classifies a call into a risk tier. Ambiguity can raise the tier, and never lowers it."""

import enum
import functools
import re
from collections.abc import Callable
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import unquote

import msgspec

from fleetspec.contract.actions import Intent
from fleetspec.contract.risk import TIERS, Condition, RiskPolicy, Rule, Tier, TierName
from fleetspec.policy import arguments, commands, globs, intents

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?")
_TRUE = ("true", "t", "yes", "y", "on", "1", "1e0")
_FALSE = ("false", "f", "no", "n", "off", "0", "null")
_READS = ("GET", "HEAD", "OPTIONS")


class _Match(enum.IntEnum):
    NO = 0
    MAYBE = 1  # it depends on how the service reads the call
    YES = 2


class Verdict(NamedTuple):
    tier: TierName
    # The numbers, from 0, of the rules that may match, and of the first that certainly does.
    possible: tuple[int, ...] = ()
    certain: int | None = None


def classify(policy: RiskPolicy, intent: Intent) -> TierName:
    return judge(policy, intent).tier


def judge(policy: RiskPolicy, intent: Intent) -> Verdict:
    """Find the highest tier among the first certain match and the possible matches before it."""
    found = functools.cache(lambda: arguments.of(intent))
    if intent.kind == "workspace" and not intent.unreadable:
        steps = commands.steps(intent.tool or "", intent.body)
        return _highest([_by_rules(policy, intent, found, step) for step in steps])
    if not intents.is_upkeep(intent):
        return _by_rules(policy, intent, found)
    # An answer to a server's question names no tool, so it counts for each whose rules read it.
    tools = {
        rule.tool or ""
        for rule in policy.rules
        if rule.service in (None, intent.service) and rule.kind in (None, "mcp") and not rule.path
        if any(found()[0].answered(name) for name in rule.when)
    }
    calls = [msgspec.structs.replace(intent, tool=tool) for tool in tools]
    return _highest([Verdict("low"), *(_by_rules(policy, call, found) for call in calls)])


def at_least(policy: RiskPolicy, tier: TierName, other: TierName) -> TierName:
    """Raise a tier to the other one, or to the next that the policy defines."""
    if TIERS.index(other) <= TIERS.index(tier):
        return tier
    return next(each for each in TIERS[TIERS.index(other) :] if each in policy.tiers)


def _highest(verdicts: list[Verdict]) -> Verdict:
    """Of equal tiers, one with a rule to show for it is preferred."""
    return max(verdicts, key=lambda each: (TIERS.index(each.tier), each.certain is not None))


def _by_rules(
    policy: RiskPolicy,
    intent: Intent,
    found: Callable[[], list[arguments.Arguments]],
    step: commands.Step | None = None,
) -> Verdict:
    possible, certain = [], None
    for number, rule in enumerate(policy.rules):
        match = _matches_target(rule, intent)
        match = min(match, _matches_step(rule, step)) if match and step else match
        for name, condition in rule.when.items() if match and not intent.unreadable else ():
            absent = _if_absent(rule, condition, intent)
            match = min(match, _agreed({_meets(condition, name, each, absent) for each in found()}))
        if match == _Match.YES:
            certain = number
            break
        if match:
            possible.append(number)
    tiers = [policy.rules[number].tier for number in possible]
    if (
        step and step.is_in_argument
    ):  # Only a rule that names it counts, and it is no certain match.
        possible, certain = [*possible, *([] if certain is None else [certain])], None
        tiers = ["low", *(policy.rules[number].tier for number in possible)]
    else:
        tiers.append(policy.default if certain is None else policy.rules[certain].tier)
    return Verdict(max(tiers, key=TIERS.index), tuple(possible), certain)


def precautions(policy: RiskPolicy, intent: Intent, tier: TierName) -> Tier:
    return Tier() if tier == "low" and intents.is_upkeep(intent) else policy.tiers[tier]


def is_plain(policy: RiskPolicy, intent: Intent, tier: TierName) -> bool:
    """Return whether the call needs no ledger entry: it has no precaution and is safe to repeat."""
    reads = intent.kind == "model" or intent.in_guest or intent.method in _READS
    harmless = reads or intents.is_upkeep(intent)
    return tier == "low" and harmless and precautions(policy, intent, tier) == Tier()


def _matches_target(rule: Rule, intent: Intent) -> _Match:
    if rule.service not in (None, intent.service) or (rule.kind not in (None, intent.kind)):
        return _Match.NO
    if (rule.command or rule.writes) and intent.kind != "workspace":
        return _Match.NO
    has_tool, has_path = intent.kind in ("mcp", "guest"), not intent.in_guest
    if (rule.tool and not has_tool) or ((rule.path or rule.method) and not has_path):
        return _Match.NO
    if intent.unreadable:
        return _Match.MAYBE
    if rule.method not in (None, intent.method):
        # Many servers answer HEAD by running GET.
        return _Match.MAYBE if (rule.method, intent.method) == ("GET", "HEAD") else _Match.NO
    paths = intents.paths(intent) if rule.path else {""}
    fits = {_fits(rule.path, path, globs.covers_path) for path in paths or ()}
    return min(_agreed(fits), _fits(rule.tool, intent.tool or "", globs.covers_tool))


def _matches_step(rule: Rule, step: commands.Step) -> _Match:
    if rule.command and step.path is None:
        if globs.covers_command(rule.command, " ".join(step.words)):
            return _Match.YES
        may_fit = any(globs.covers_command(rule.command, each) for each in commands.spellings(step))
        return _Match.MAYBE if may_fit else _Match.NO
    if rule.writes and step.path is not None:
        if globs.covers_path(rule.writes, step.path):
            return _Match.YES
        is_inside = step.is_tree and globs.reaches_into(rule.writes, step.path)
        return _Match.MAYBE if is_inside or fnmatchcase(step.path, rule.writes) else _Match.NO
    return _Match.NO if rule.command or rule.writes or step.is_in_argument else _Match.YES


def _agreed(verdicts: set[_Match]) -> _Match:
    return min(verdicts) if len(verdicts) == 1 else _Match.MAYBE


def _fits(glob: str | None, text: str, covers: Callable[[str, str], bool]) -> _Match:
    if glob is None or covers(unquote(glob), text):
        return _Match.YES
    loose, pattern = text.strip().rstrip("/").casefold(), unquote(glob).casefold()
    # Also with no suffix, which some servers take for a format.
    spellings = (loose, f"{loose}/", re.sub(r"\.\w+\Z", "", loose))
    may_fit = any(fnmatchcase(one, pattern) or covers(pattern, one) for one in spellings)
    return _Match.MAYBE if may_fit or fnmatchcase(text, unquote(glob)) else _Match.NO


def _if_absent(rule: Rule, condition: Condition, intent: Intent) -> _Match:
    """A service fills in what a call leaves out: the whole amount, say, or false."""
    if condition.equals is not None and condition.equals.casefold() != "false":
        return _Match.NO
    # A rule that names no call is not about every read that lacks its argument.
    is_named = rule.method or rule.path or rule.tool
    reads = intent.method in _READS or (intent.kind == "model" and not (rule.service or rule.kind))
    return _Match.NO if reads and not is_named else _Match.MAYBE


def _meets(condition: Condition, name: str, found: arguments.Arguments, absent: _Match) -> _Match:
    if found.opaque:
        return _Match.MAYBE
    readings = found.named(name)
    verdicts = {
        absent if each.value is arguments.ABSENT.value else _passes(condition, each.value)
        for each in readings
    }
    match = _agreed(verdicts)
    return match if any(each.exact for each in readings) else min(match, _Match.MAYBE)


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
    given, wanted = text.strip().casefold(), wanted.casefold()
    # Some servers take all that is not false for true, and an empty value for either.
    is_true = given not in _FALSE if wanted == "true" else wanted in _TRUE and given in _TRUE
    is_false = wanted in _FALSE and given in (*_FALSE, "")
    return _Match.MAYBE if given == wanted or is_true or is_false else _Match.NO
