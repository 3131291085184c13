"""What a deploy works from, whether `apply` runs it or the stock `pyinfra` command does."""

import functools

from pyinfra.api.exceptions import DeployError
from pyinfra.context import ctx_host

from fleetspec.engine.connector import FleetConnector, fleet_at
from fleetspec.errors import FleetspecError
from fleetspec.planning import survey
from fleetspec.planning.intent import Intent, Secrets
from fleetspec.rollout.target import Target


def current_target() -> Target:
    host = ctx_host.get()  # type: ignore[no-untyped-call]
    if "target" not in host.connector_data:
        if not isinstance(host.connector, FleetConnector):
            raise DeployError("these deploys need a fleet; use @fleetspec/PATH as the inventory")
        try:
            intent = _intent(host.data.fleet)
            target = survey.target_for(intent, host)
            survey.take_lock(target)
            alone = survey.Survey(intent, {host.name: target}, _secrets(host.data.fleet), True)
            alone.look()
        except FleetspecError as error:
            raise DeployError(str(error)) from None
        plan = target.plan
        obstacles = [*plan.errors, *plan.refusals]
        if plan.losses or plan.rolls_back_from:
            obstacles.append("this destroys state or rolls back; use `fleetspec apply`")
        moves = alone.custody.moves
        if plan.moves or any(host.name in (move.source, move.target) for move in moves):
            obstacles.append("instances change hosts; use `fleetspec apply`")
        if obstacles:
            raise DeployError(f"{host.name}: " + "\n".join(obstacles))
        host.connector_data["target"] = target
    found: Target = host.connector_data["target"]
    return found


@functools.cache
def _intent(path: str) -> Intent:
    intent = Intent.of(fleet_at(path), groups=())
    intent.save_placement()
    return intent


@functools.cache
def _secrets(path: str) -> Secrets:
    return _intent(path).secrets(required=True)
