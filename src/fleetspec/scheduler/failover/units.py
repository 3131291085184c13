"""The units of a release as the bucket names them, and which of them this host should claim."""

from collections.abc import Collection, Iterable

from fleetspec.contract import instance_keys
from fleetspec.contract.host import FailoverConfig, fingerprint
from fleetspec.contract.names import agent_of
from fleetspec.scheduler.failover.leases import Claims, HostLease
from fleetspec.scheduler.system.release import Release


class Units:
    def __init__(self, release: Release) -> None:
        self.release, config = release, release.host
        routes = dict(config.routes)
        routes |= {
            "/".join(n): a.config.route(config.host)
            for n, a in release.agents.items()
            if "/".join(n) not in routes
        }
        owners = {
            u: host for name, route in routes.items() for u, host in route.units(name).items()
        }
        self.own = {unit for unit, host in owners.items() if host == config.host}
        self.own_digests = frozenset(map(fingerprint, self.own))
        # Another host's release may have an agent's earlier name, or its earlier `count`.
        self._by_digest = {fingerprint(each): unit for unit in owners for each in self._names(unit)}
        known = (config.host, *(config.peers.addresses if config.peers else ()))
        self.hosts = {fingerprint(host): host for host in known}

    def named(self, digest: str) -> str | None:
        return self._by_digest.get(digest)

    def held(self, host: str, lease: HostLease, claims: Claims) -> dict[str, str]:
        """Return a host's units, each with the digest under which that host knows it."""
        held = {unit: digest for digest in lease.units if (unit := self.named(digest))}
        for digest, claim in claims.since(lease.followed):
            if (unit := self.named(digest)) and claim.owner == fingerprint(host):
                held[unit] = digest
            elif unit:
                held.pop(unit, None)
        return held

    def preferred_host(self, unit: str, living: Collection[str]) -> str:
        """Every host picks the same one, which spreads a lost host's units over the others."""
        config = self.release.host
        peers = config.peers.realms.get(unit.partition("/")[0], ()) if config.peers else ()
        hosts = (config.host, *(peer for peer in peers if peer in living))
        return max(hosts, key=lambda host: fingerprint((unit, host)))

    def fitting(self, wanted: Iterable[str], config: FailoverConfig) -> list[str]:
        """Return those that this host may take and has room for, beside its own."""
        needs = [need for unit in self.own if (need := config.needs.get(agent_of(unit)))]
        stored = config.room.stored - sum(need.stored for need in needs)
        resident = config.room.resident - sum(need.resident for need in needs)
        chosen = []
        for unit in sorted(wanted):
            need = config.needs.get(agent_of(unit))
            if need and need.stored <= stored and need.resident <= max(resident, 0):
                stored, resident = stored - need.stored, resident - need.resident
                chosen.append(unit)
        return chosen

    def _names(self, unit: str) -> list[str]:
        tenant, name, *key = unit.split("/")
        agent = self.release.agents.get((tenant, name))
        names = (*(agent.config.renamed_from if agent else ()), name)
        units = ("/".join((tenant, each, *key)) for each in names)
        return [alias for each in units for alias in instance_keys.unit_aliases(each)]
