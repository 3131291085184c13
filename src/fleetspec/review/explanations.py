"""Says offline what an agent's policies decide and why, with the code that hosts decide by."""

import ipaddress
import json
from collections.abc import Iterator
from dataclasses import dataclass

from fleetspec.contract.actions import Intent
from fleetspec.contract.risk import Tier, TierName
from fleetspec.errors import UsageError
from fleetspec.policy import egress, intents, risk
from fleetspec.render import services
from fleetspec.spec import Agent, Fleet, Problem, SpecError
from fleetspec.spec.model.expectations import Call, Test
from fleetspec.spec.problems import shown_key, suggest

# This stands for whatever public address a name may have. Nothing connects to it.
_ANY_PUBLIC_ADDRESS = ipaddress.ip_address("192.0.2.1")


@dataclass(frozen=True)
class CallExplanation:
    tier: TierName
    rule: int | None  # the one that gives the tier, counted from 1; None for the default
    reasons: list[str]
    precautions: list[str]


@dataclass(frozen=True)
class EgressExplanation:
    allowed: bool
    rule: str | None
    reasons: list[str]


def find_agent(fleet: Fleet, name: str) -> Agent:
    tenant, _, rest = name.partition("/")
    agents = fleet.tenants[tenant].agents if tenant in fleet.tenants else {}
    if (agent := agents.get(rest.partition("/")[0])) is None:
        advice = suggest(name, (each.id for each in fleet.agents()), "add it")
        raise UsageError(f"there is no agent {name[:130]!r}; {advice}")
    return agent


def explain_call(fleet: Fleet, agent: Agent, call: Call) -> CallExplanation:
    """Raises UsageError for a call that the gateway would refuse before it classifies it."""
    if (policy := services.policy(agent)) is None:
        raise UsageError(f"{agent.id} has no `risk`, so its calls get no tier; give it a policy")
    intent = _intent(agent, call)
    verdict = risk.judge(policy, intent)

    def rule(number: int) -> str:
        place = "built in"
        if agent.risk_name in fleet.source.names("risk_policies"):
            place = str(fleet.position("risk_policies", agent.risk_name or "", "rules", number))
        return f"rule {number + 1} of `{agent.risk_name}` ({place})"

    reasons = [f"it cannot be read with certainty: {intent.unreadable}"] * bool(intent.unreadable)
    for number in verdict.possible:
        tier = policy.rules[number].tier
        reasons.append(f"{rule(number)} may match, as servers could read it, and gives {tier}")
    if verdict.certain is not None:
        reasons.append(
            f"{rule(verdict.certain)} matches, and gives {policy.rules[verdict.certain].tier}"
        )
    elif intents.is_upkeep(intent) and verdict == risk.Verdict("low"):
        reasons.append("it is one of MCP's own reads")
    else:
        reasons.append(f"no rule certainly matches, and the default is {policy.default}")
    if policy.classifier and verdict.tier != "critical":
        reasons.append("the classifier, which is not asked here, may raise that")
    numbers = [each for each in (verdict.certain, *verdict.possible) if each is not None]
    deciding = next((n + 1 for n in numbers if policy.rules[n].tier == verdict.tier), None)
    precautions = list(_precautions(risk.precautions(policy, intent, verdict.tier)))
    return CallExplanation(verdict.tier, deciding, reasons, precautions)


def explain_egress(fleet: Fleet, agent: Agent, destination: str) -> EgressExplanation:
    target, port = egress.parse(destination)
    urls = [service.url for service in services.services(agent).values()]
    hosts = {each for host in fleet.hosts.values() for each in (host.address, host.peer_address)}
    names, address = ([target], _ANY_PUBLIC_ADDRESS) if isinstance(target, str) else ([], target[0])
    if why := "the host itself" if target == "localhost" else egress.forbidden(address):
        return EgressExplanation(False, None, [f"it is {why}, which is always denied"])
    # A host answers lookups only of declared names, so no network's rule allows a name.
    rules = [
        rule for rule in agent.egress if isinstance(egress.parse(rule).target, str) == bool(names)
    ]
    denial = "no rule of its `egress` covers it"
    for rule in rules:
        verdict = egress.Allowed([rule], urls, hosts).judge(address, port, names, lambda _: [])
        if verdict.denial is None:
            reasons = [f"its `egress` has {rule}"]
            if rule.startswith("*."):
                reasons.append("a host still denies a name whose address is private or a host's")
            return EgressExplanation(True, rule, reasons)
        if verdict.denial != egress.UNDECLARED:
            denial = f"{rule} covers it, but {verdict.denial}"
    return EgressExplanation(False, None, [denial])


def require_passing_tests(fleet: Fleet) -> None:
    problems = []
    for name, test in fleet.tests.items():
        try:
            failure = _failure(fleet, test)
        except UsageError as error:
            failure = f"cannot run: {error}"
        if failure:
            problems.append(Problem(fleet.position("tests", name), f"the test `{name}` {failure}"))
    if problems:
        raise SpecError(problems)


def _failure(fleet: Fleet, test: Test) -> str | None:
    agent = find_agent(fleet, test.agent)
    if test.call:
        call = explain_call(fleet, agent, test.call)
        expected, found, reasons = str(test.tier), str(call.tier), call.reasons
    else:
        connection = explain_egress(fleet, agent, test.egress or "")
        expected, found = ("allowed" if a else "denied" for a in (test.allowed, connection.allowed))
        reasons = connection.reasons
    if found == expected:
        return None
    why = ", and ".join(reasons)
    return f"expects {expected}, but gets {found}: {why}; fix the policy or the test"


def _intent(agent: Agent, call: Call) -> Intent:
    body = (call.body or "").encode()
    if call.command:
        shell = {"command": ["sh", "-c", call.command], "terminal": False, "stdin": False}
        return intents.of_workspace("run", json.dumps(shell).encode())
    if call.writes:
        return intents.of_workspace("write", json.dumps({"paths": [call.writes]}).encode())
    if call.service is None:
        return intents.of_tool(call.tool or "", body or b"{}")
    if (service := services.services(agent).get(call.service)) is None:
        advice = suggest(call.service, agent.services, "add it to the agent's `services`")
        raise UsageError(f"{agent.id} has no service {shown_key(call.service)}; {advice}")
    if call.tool and service.kind != "mcp":
        raise UsageError(f"`{call.service}` is no MCP service; give a `path` in place of `tool`")
    if call.tool:
        params = f'{{"name": {json.dumps(call.tool)}, "arguments": {call.body or "{}"}}}'
        body = f'{{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {params}}}'.encode()
    headers = {name.lower(): value for name, value in call.headers.items()}
    if body:
        kind = "json" if body.lstrip()[:1] in b"{[" else "x-www-form-urlencoded"
        headers.setdefault("content-type", f"application/{kind}")
    method, target = (
        call.method or ("POST" if body else "GET"),
        call.path.encode().decode("latin-1"),
    )
    try:
        return intents.of_request(call.service, service, method, target, headers.items(), body)
    except ValueError as error:
        raise UsageError(f"the gateway would refuse this call: {error}; correct it") from None


def _precautions(tier: Tier) -> Iterator[str]:
    if tier.checkpoint != "none":
        yield f"a checkpoint of the {'VM' if tier.checkpoint == 'vm' else 'consistency group'}"
    if tier.approval:
        yield f"approval by {tier.approval.by}"
    if tier.review:
        yield "a review of the files that it changes"
