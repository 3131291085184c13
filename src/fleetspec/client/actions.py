"""Finds and decides actions, for an operator with SSH or an approver without it."""

import functools
from pathlib import Path

from fleetspec.client import approver
from fleetspec.client.fleet import Answers, AnyFleet, ask_schedulers
from fleetspec.client.host import HostClient
from fleetspec.contract import control
from fleetspec.contract.actions import Query, Shown, Statement
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.spec import Fleet


class ActionClient:
    """Asks each host over SSH, and at its ingress if that fails."""

    def __init__(self, fleet: AnyFleet, key: Path | None, ca: Path | None, *, ssh: bool) -> None:
        self._fleet, self._key, self._ca, self._ssh = fleet, key, ca, ssh
        self._over_ssh: set[str] = set()

    @functools.cached_property
    def signer(self) -> approver.Signer:
        return approver.Signer(self._spec, self._key)

    @property
    def _spec(self) -> Fleet:
        if isinstance(self._fleet, Fleet):
            return self._fleet
        raise UsageError("approvers sign for the spec; unset FLEETSPEC_URL, or use the console")

    def search(self, query: Query) -> Answers[list[Shown]]:
        if not isinstance(self._fleet, Fleet):
            return ask_schedulers(
                self._fleet.living_hosts, lambda c: c.call(control.ACTIONS, query)
            )
        guarded = (t for t in self._fleet.tenants.values() if t.approvers)
        with_approvers = {host for tenant in guarded for host in tenant.hosts}
        with_approvers &= {host.name for host in self._fleet.living_hosts}
        hosts = self._fleet.living_hosts if self._ssh else ()
        answers = ask_schedulers(hosts, lambda client: client.call(control.ACTIONS, query))
        self._over_ssh = set(answers.results)
        if self._ssh and not self._fleet.ingress:
            return answers
        for name in sorted(with_approvers - self._over_ssh):
            try:
                answers.results[name] = self.submit(name, Statement(id=query.id))
                answers.failures.pop(name, None)
            except UsageError:
                if not self._ssh:
                    raise
                break  # Without an approver's key, the SSH failure is the more useful error.
            except FleetspecError as error:
                earlier = answers.failures.get(name)
                answers.failures[name] = FleetspecError(f"{earlier}\n{error}") if earlier else error
        return answers

    def find(self, action_id: str) -> Shown:
        answers = self.search(Query(id=action_id))
        for found in answers.results.values():
            if found:
                return found[0]
        if answers.failures:
            raise FleetspecError("\n".join(map(str, answers.failures.values())))
        raise UsageError(f"there is no action {action_id!r} for you; see `fleetspec action list`")

    def submit(self, name: str, statement: Statement) -> list[Shown]:
        host, signed = self._spec.hosts[name], self.signer.sign(name, statement)
        if name not in self._over_ssh:
            return approver.through_ingress(self._spec, host, signed, self._ca)
        with HostClient(host) as client:
            return client.call(control.APPROVER, signed)
