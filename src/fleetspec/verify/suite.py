"""`verify`: the checks, on all hosts at once, over fleetspec's own connection."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from testinfra.backend.base import BaseBackend, CommandResult
from testinfra.host import Host

from fleetspec import spec
from fleetspec.contract.record import Record
from fleetspec.engine import runner
from fleetspec.planning.intent import Intent
from fleetspec.rollout.session import surveyed
from fleetspec.rollout.target import Target
from fleetspec.ssh.connection import Connection
from fleetspec.ssh.errors import HostError
from fleetspec.verify.checks import REMEDY, Check, Skipped, for_fleet

CHECK_SECONDS = 900

Status = Literal["passed", "failed", "skipped"]


class Result(Record, frozen=True, kw_only=True):
    host: str
    check: str
    status: Status
    details: tuple[str, ...] = ()


class _Backend(BaseBackend):  # type: ignore[misc]
    NAME = "fleetspec"

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection.host.name)
        self._connection = connection
        self._encoding = "utf-8"

    def run(self, command: str, *args: str, **kwargs: Any) -> CommandResult:
        line = self.get_command(command, *args)
        result = self._connection.run(["sh", "-c", line], timeout=CHECK_SECONDS)
        stdout, stderr = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
        return self.result(result.status, line.encode(), stdout, stderr)


def verify(path: Path, groups: Sequence[str], limit: Sequence[str] = ()) -> list[Result]:
    intent = Intent.of(spec.load(path), groups, limit)
    checks = for_fleet(intent.fleet, intent.lock.inputs)
    with surveyed(intent, to_apply=False) as survey:
        targets = survey.targets.values()
        found = runner.in_parallel(lambda target: list(_check(target, checks)), targets)
        results = [result for own in found for result in own]
        hosts = {each.name: _testinfra(each) for each in targets if each.connector.host.connected}
        if intent.fleet.checks and hosts:
            from fleetspec.verify import own_checks

            results += (Result(**each._asdict()) for each in own_checks.run(intent.fleet, hosts))
    order = {name: number for number, name in enumerate(survey.targets)}
    return sorted(results, key=lambda result: order.get(result.host, len(order)))


def _testinfra(target: Target) -> Host:
    backend = _Backend(target.connector.connection)
    host = Host(backend)
    backend.set_host(host)
    return host


def _check(target: Target, checks: Sequence[Check]) -> Iterator[Result]:
    def outcome(check: str, details: Sequence[str], status: Status = "failed") -> Result:
        status = status if details else "passed"
        return Result(host=target.name, check=check, status=status, details=tuple(details))

    errors = target.plan.warnings if target.plan.awaits_deploys else target.plan.errors
    yield outcome("reachable_and_fit_to_be_a_host", errors)
    if errors:
        return
    if not target.observed.release:
        yield outcome("provisioned", [f"this host is not provisioned; {REMEDY}"])
        return
    host = _testinfra(target)
    for check in checks:
        try:
            yield outcome(check.__name__, list(check(host, target)))
        except Skipped as why:
            yield outcome(check.__name__, [str(why)], "skipped")
        except HostError as error:
            yield outcome(check.__name__, [error.problem])
        except (AssertionError, RuntimeError) as error:
            # testinfra's way to say that a command gave an unexpected status.
            yield outcome(check.__name__, [f"could not be checked: {error}"])
