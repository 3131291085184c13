"""Finds the weak or reused secrets that an apply would bring to the fleet for the first time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fleetspec.planning.intent import Secrets
from fleetspec.planning.observed import Observed
from fleetspec.planning.release import keyed_digest
from fleetspec.spec import Fleet, SecretRef
from fleetspec.spec.credentials import unsafe_values


class CredentialChecks:
    """A value that any one of the hosts has may go to the others, so that a fleet can grow."""

    def __init__(self, fleet: Fleet, secrets: Secrets, hosts: Sequence[Observed]) -> None:
        self._hosts = hosts
        values = {name: value for name, value in secrets.items() if isinstance(value, bytes)}
        self._unsafe = list(unsafe_values(fleet, values, self._is_deployed))

    def refusals(self, wanted: Mapping[str, SecretRef]) -> list[str]:
        """Return the refusals for a host that would get these secrets."""
        references = {
            replace(each, derived="") if each.derived else each for each in wanted.values()
        }
        return [message for reference, message in self._unsafe if reference in references]

    def _is_deployed(self, directory: str, value: bytes) -> bool:
        # A rotation moves a value to another file of its directory.
        return any(
            entry.endswith(keyed_digest(host.digest_key, path, value))
            for host in self._hosts
            if host.digest_key
            for path, entry in host.listing.items()
            if path.startswith(f"{directory}/")
        )
