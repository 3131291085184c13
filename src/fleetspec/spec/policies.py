"""Merges a fleet's policies with the built-in ones, and checks that their keys agree."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

import msgspec

from fleetspec import resources
from fleetspec.contract import host as contract
from fleetspec.contract.pauses import LONGEST_THRESHOLD, PauseKind
from fleetspec.contract.risk import TierName
from fleetspec.spec import dead_rules
from fleetspec.spec.context import Context, frozen, written
from fleetspec.spec.model import policies as model
from fleetspec.spec.model.document import Document
from fleetspec.spec.source import read_source
from fleetspec.spec.tree import KeyPath


@dataclass(frozen=True)
class Policies:
    suspend: Mapping[str, contract.SuspendPolicy]
    snapshots: Mapping[str, contract.SnapshotPolicy]
    risk: Mapping[str, model.RiskPolicy]
    review: Mapping[str, model.ReviewRule]


@functools.cache
def built_in() -> Document:
    source, _ = read_source(resources.shipped("policies"), Document.model_fields)
    return Document.model_validate({"version": "1", "name": "built-in", **source.root})


def resolve_policies(context: Context) -> Policies:
    document = context.document
    for name, risk in document.risk_policies.items():
        _check_risk(context, name, risk)
    snapshots = built_in().snapshot_policies | document.snapshot_policies
    return Policies(
        suspend_policies(document.suspend_policies),
        frozen((name, _snapshot_policy(given)) for name, given in snapshots.items()),
        frozen((built_in().risk_policies | document.risk_policies).items()),
        _review_rules(context),
    )


def suspend_policies(
    own: Mapping[str, model.SuspendPolicy],
) -> Mapping[str, contract.SuspendPolicy]:
    every = {**built_in().suspend_policies, **own}
    return frozen((name, _suspend_policy(given)) for name, given in every.items())


def _suspend_policy(given: model.SuspendPolicy) -> contract.SuspendPolicy:
    keys = dict(given)
    auto = tuple(kind for kind in get_args(PauseKind) if keys[f"{kind}_after"] == "auto")
    keys |= {f"{kind}_after": LONGEST_THRESHOLD for kind in auto}
    keys["delay_budget"] = given.delay_budget if auto else None
    return contract.SuspendPolicy(**keys, auto=auto)


@functools.cache
def default_snapshots() -> contract.SnapshotPolicy:
    """Return the policy of an agent that names none. A fleet's own `daily` does not replace it."""
    daily = _snapshot_policy(built_in().snapshot_policies["daily"])
    return msgspec.structs.replace(daily, drill=None, implicit=True)


def _snapshot_policy(given: model.SnapshotPolicy) -> contract.SnapshotPolicy:
    return msgspec.convert(given, contract.SnapshotPolicy, from_attributes=True)


def _review_rules(context: Context) -> Mapping[str, model.ReviewRule]:
    rules = dict(built_in().review)
    for name, given in context.document.review.items():
        rules[name] = rules.get(name, given).model_copy(update=written(given))
        if rules[name].flag is None and not context.report.is_damaged("review", name):
            context.report.add(
                ("review", name),
                f"the rule `{name}` has no `flag`; "
                f"add one, or override a built-in rule: {', '.join(built_in().review)}",
            )
        for tenant in given.tenants:
            known = context.report.source.names("tenants")
            context.expect(tenant, known, "tenants", ("review", name, "tenants"))
    return frozen(rules.items())


def _check_risk(context: Context, name: str, policy: model.RiskPolicy) -> None:
    at, report = ("risk_policies", name), context.report
    if report.is_damaged(*at):
        return
    if "critical" in policy.tiers and not policy.tiers["critical"].approval:
        message = "the critical tier has no `approval`; add one, such as approval: {by: APPROVERS}"
        report.add((*at, "tiers", "critical"), message)
    uses: list[tuple[KeyPath, TierName]]
    uses = [((*at, "rules", index), rule.tier) for index, rule in enumerate(policy.rules)]
    uses += [((*at, "classifier"), "critical")] if policy.classifier else []
    for place, tier in [((*at, "default"), policy.default), *uses]:
        if tier not in policy.tiers:
            report.add(place, f"the tier `{tier}` is used but not defined; add it under `tiers`")
    services, declared = report.source.names("services"), list(context.document.services.items())
    for tenant, given in context.document.tenants.items():
        services |= report.source.names("tenants", tenant, "services")
        declared += given.services.items()
    for index, rule in enumerate(policy.rules):
        reached = [(each.kind, each.url) for key, each in declared if rule.service in (None, key)]
        if cause := dead_rules.cause(rule, policy.rules[:index], reached):
            report.add((*at, "rules", index), f"this rule can never match: {cause}")
        if rule.service:
            context.expect(rule.service, services, "services", (*at, "rules", index, "service"))
