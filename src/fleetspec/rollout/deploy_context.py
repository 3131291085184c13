"""Gives a deploy its target, whether `apply` or the stock `pyinfra` command runs it."""

import functools

from fleetspec.engine import facts, operations, runner
from fleetspec.engine.connector import FleetConnector, fleet_at
from fleetspec.planning.intent import Intent, Secrets
from fleetspec.planning.survey import Survey
from fleetspec.rollout import fleet_deploys, session
from fleetspec.rollout.target import Target
from fleetspec.ssh.errors import HostError


def deploy(target: Target) -> None:
    target.connector.host.connector_data["target"] = target
    if fleet_deploys.run(target, "before") or target.plan.awaits_deploys:
        target.progress.plan_again()
    runner.deploy(target.connector)


def current_target() -> Target:
    with runner.deploying() as connector:
        data = connector.host.connector_data
        target: Target = data.get("target") or data.setdefault("target", _plan_alone(connector))
    return target


def _plan_alone(connector: FleetConnector) -> Target:
    """Plan a host for the stock command. Only operations write, so `--dry` changes nothing."""
    name, path = connector.host.name, connector.host.data.fleet
    intent, secrets = _load(path)
    if intent.fleet.hosts[name].deploys.every:
        raise HostError(name, "the spec gives it `deploys` of its own; use `fleetspec apply`")
    target = Target(intent, name, connector)
    survey = Survey(intent, {name: target}, secrets, to_apply=True)
    session.look(survey)
    plan = target.plan
    obstacles = [*plan.errors, *plan.refusals]
    if plan.losses or plan.rolls_back_from:
        obstacles.append("this destroys state or rolls back; use `fleetspec apply`")
    if plan.moves or any(name in (move.source, move.target) for move in survey.ownership.moves):
        obstacles.append("instances change hosts; use `fleetspec apply`")
    if obstacles:
        raise HostError(name, "\n".join(obstacles))
    changes_lock = target.record_storage_id or intent.lock != intent.found_lock
    if plan.has_changes or target.observed.previous_secrets or changes_lock:
        operations.call(function=lambda: _begin(target, path), name="lock the host")
    return target


def _begin(target: Target, path: str) -> None:
    session.take_lock(target)
    then, now = target.observed, facts.observe(target.connector, target.host.storage.path, [])
    if (now.fingerprint, now.storage.id) != (then.fingerprint, then.storage.id):
        raise HostError(target.name, "it has changed since it was planned; run this again")
    _save_placement(path)


@functools.cache
def _load(path: str) -> tuple[Intent, Secrets]:
    intent = Intent.of(fleet_at(path), groups=())
    return intent, intent.secrets(required=True)


@functools.cache
def _save_placement(path: str) -> None:
    """This runs once, because a second write would drop the storage ids recorded in between."""
    _load(path)[0].save_placement()
