"""Finds the changes that review rules can warn about."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fleetspec.contract.access import ROLES
from fleetspec.contract.groups import DATABASES
from fleetspec.policy import egress
from fleetspec.review import deploys, retention, risk
from fleetspec.review.changes import Change, earlier_name
from fleetspec.spec import Agent, Fleet
from fleetspec.spec.model.groups import LAYERS, Store
from fleetspec.spec.model.policies import FlagName, ReviewRule
from fleetspec.spec.model.quantities import format_duration

_LEVELS = ("off", "warn", "fail")
_OPEN_PREFIX = {4: 8, 6: 16}  # a shorter prefix is much of the internet


@dataclass(frozen=True, order=True)
class Flag:
    name: FlagName
    subject: str  # TENANT/AGENT, a host, or a section
    detail: str
    instances: int = 0
    host: str = ""  # if those instances are only the ones there

    @property
    def tenant(self) -> str | None:
        return self.subject.partition("/")[0] if "/" in self.subject else None


def paired_agents(old: Fleet | None, new: Fleet) -> Iterator[tuple[Agent | None, Agent]]:
    """Yield (old agent or None, new agent) for each agent of the new fleet."""
    before = {agent.id: agent for agent in old.agents()} if old else {}
    for agent in new.agents():
        earlier = earlier_name(agent, before)
        yield before[earlier] if earlier else None, agent


def find_flags(old: Fleet | None, new: Fleet, changes: Iterable[Change]) -> list[Flag]:
    flags = set(_from_changes(changes))
    for was, agent in paired_agents(old, new):
        size = agent.per_user.max if agent.per_user else agent.count or 1
        flags.update(Flag(name, agent.id, detail, size) for name, detail in _of_agent(was, agent))
    if old:
        flags.update(_of_fleet(old, new), _of_clients(old, new), _of_operators(old, new))
    flags.update(Flag("deploy_changed", "deploys", each) for each in deploys.changes(old, new))
    return sorted(flags)


def _from_changes(changes: Iterable[Change]) -> Iterator[Flag]:
    for change in changes:
        match change.kind:
            case "refused" | "destroyed" | "restarted" | "host_removed":
                where = f"{len(change.instances) or 'all'} on {change.host}" if change.agent else ""
                detail = ": ".join(filter(None, (where, ", ".join(change.reasons))))
                subject = change.agent or change.host
                size = len(change.instances)
                yield Flag(change.kind, subject, detail or "removed", size, change.host)


def _of_agent(old: Agent | None, new: Agent) -> Iterator[tuple[FlagName, str]]:
    for rule in new.egress:
        if not any(_covers(earlier, rule) for earlier in (old.egress if old else ())):
            yield "egress_widened", f"may now reach {rule}"
            target, _ = egress.parse(rule)
            if not isinstance(target, str) and target.prefixlen < _OPEN_PREFIX[target.version]:
                yield "egress_open", f"{rule} is much of the internet"
    for name, service in new.services.items():
        if not old or name not in old.services or old.services[name].url != service.url:
            yield "egress_widened", f"may now call the service {name}"
        elif service.oauth and service.oauth.token_url not in (
            old.services[name].urls_with_credentials.values()
        ):
            yield "egress_widened", f"the service {name} gets its tokens from another URL"
    before = {store.name: store.given for store in (old.stores if old else ())}
    for store in new.stores:
        was = before.get(store.name)
        if store.given.type in DATABASES and (was and was.url) != store.given.url:
            yield "egress_widened", f"may now reach the database of {store.name}"
        if store.given.has_one_place and _place(was) != _place(store.given):
            detail = f"all instances share {store.name}, and it is never restored or erased"
            yield "store_shared", detail
    if ports := sorted(set(new.public_ports) - set(old.public_ports if old else ())):
        yield "client_widened", f"anyone may now reach the ports {', '.join(map(str, ports))}"
    asked, asks = (each and each.risk and each.risk.classifier for each in (old, new))
    if asks and not (asked and asked.url == asks.url):
        yield "egress_widened", "its calls are now shown to a classifier"
    if old is None:
        return
    yield from (("risk_lowered", detail) for detail in risk.lowered(old.risk, new.risk))
    yield from (("consistency_weakened", detail) for detail in _weakened(old, new))
    yield from (("retention_shortened", detail) for detail in _shortened(old, new))
    if old.protect and not new.protect:
        yield "protection_removed", "protect true -> false"


def _place(store: Store | None) -> object:
    return store and (store.url, store.place, store.capture)


def _covers(wide: str, narrow: str) -> bool:
    (outer, outer_port), (inner, inner_port) = egress.parse(wide), egress.parse(narrow)
    if outer_port != inner_port or type(outer) is not type(inner):
        return False
    if isinstance(outer, str) or isinstance(inner, str):
        return outer == inner or (wide.startswith("*.") and narrow.endswith(wide[1:]))
    return inner[0] in outer and inner[-1] in outer


def _weakened(old: Agent, new: Agent) -> Iterator[str]:
    if old.hooks.quiesce and not new.hooks.quiesce:
        yield "it has no quiesce hook any more"
    if old.write_log and not new.write_log:
        yield "it has no write log any more"
    elif [log.durable for log in (old.write_log, new.write_log) if log] == ["bucket", "host"]:
        yield "write_log.durable bucket -> host"
    was, now = old.consistency_group, new.consistency_group
    if was is None:
        return
    if now is None:
        yield "it no longer has a consistency group"
        return
    if (was.consistency, now.consistency) == ("application", "crash"):
        yield "consistency application -> crash"
    for layer in LAYERS:
        if layer == "models":
            lost = [name for name, pin in was.models if pin and not getattr(now.models, name)]
        else:
            had, has = ([store.type for store in getattr(group, layer)] for group in (was, now))
            lost = [kind for kind in had if has.count(kind) < had.count(kind)]
        yield from (f"{layer} no longer covers {name}" for name in lost)


def _shortened(old: Agent, new: Agent) -> Iterator[str]:
    yield from retention.shortened_snapshots(old.snapshots, new.snapshots)
    yield from retention.narrowed_persist(old.persist, new.persist)
    expiry = new.per_user.expire_after if new.per_user else None
    if old.per_user and expiry and retention.expires_sooner(old.per_user.expire_after, expiry):
        yield (
            f"users who have been idle for {format_duration(expiry)} are erased, "
            "with their checkpoints, stores and backups"
        )


def _of_fleet(old: Fleet, new: Fleet) -> Iterator[Flag]:
    if old.backup and not new.backup:
        yield Flag("retention_shortened", "backup", "removed")
    elif old.backup and new.backup and new.backup.every > old.backup.every:
        every = f"every {format_duration(old.backup.every)} -> {format_duration(new.backup.every)}"
        yield Flag("retention_shortened", "backup", every)
    for name in old.tenants.keys() & new.tenants.keys():
        before = old.tenants[name].approvers
        for group, approvers in new.tenants[name].approvers.items():
            for member, person in approvers.members.items() if group in before else ():
                if before[group].members.get(member) != person:
                    detail = f"{member} is new, or has a new key or token"
                    yield Flag("risk_lowered", f"{name}/approvers.{group}", detail)
    for name, test in old.tests.items():
        if new.tests.get(name) != test:
            yield Flag("review_weakened", "tests", f"the test {name} is removed or changed")
    for name, rule in old.review.items():
        if rule.level != "off" and _is_laxer(rule, new.review.get(name)):
            yield Flag("review_weakened", "review", f"the rule {name} is removed or relaxed")


def _of_clients(old: Fleet, new: Fleet) -> Iterator[Flag]:
    renames = new.renames
    for tenant in old.tenants.keys() & new.tenants.keys():
        for name, client in new.tenants[tenant].clients.items():
            was = old.tenants[tenant].clients.get(name)
            if scopes := sorted(set(client.scopes) - set(was.scopes if was else ["call"])):
                detail = f"gains the scope {', '.join(scopes)}"
                yield Flag("client_widened", f"{tenant}/clients.{name}", detail)
            if was and not was.agents:
                continue
            earlier = (f"{tenant}/{agent}" for agent in (was.agents if was else ()))
            had = {renames.get(agent, agent) for agent in earlier}
            gained = [agent for agent in client.agents if f"{tenant}/{agent}" not in had]
            if gained or not client.agents:
                detail = f"may now call {', '.join(gained) or f'every agent of {tenant}'}"
                yield Flag("client_widened", f"{tenant}/clients.{name}", detail)


def _of_operators(old: Fleet, new: Fleet) -> Iterator[Flag]:
    for name, now in new.operators.items():
        if was := old.operators.get(name):
            is_wider = bool(was.tenants) and not set(now.tenants or [""]) <= set(was.tenants)
            if not (is_wider or ROLES.index(now.role) > ROLES.index(was.role)):
                continue
        detail = f"is now {now.role} of {', '.join(now.tenants) or 'every tenant'}"
        yield Flag("client_widened", f"operators.{name}", detail)


def _is_laxer(old: ReviewRule, new: ReviewRule | None) -> bool:
    return (
        new is None
        or new.flag != old.flag
        or _LEVELS.index(new.level) < _LEVELS.index(old.level)
        or new.over > old.over
        or bool(new.tenants and (not old.tenants or set(old.tenants) - set(new.tenants)))
    )
