"""Tells a worker why something failed, and logs the errors that workers gave their callers."""

import logging
import time

from fleetspec.contract.ingress import Refused, Rejected
from fleetspec.scheduler.state.rows import instance_name
from fleetspec.scheduler.system import logs, metrics
from fleetspec.scheduler.system.errors import OperationError, describe
from fleetspec.scheduler.telemetry.pseudonyms import Pseudonyms

log = logging.getLogger(__name__)


def refusal(number: int, error: Exception) -> Refused:
    if isinstance(error, OperationError):
        words = {"message": str(error), "public": error.for_applications}
        return Refused(number=number, code=error.code, owner=error.owner, **words)
    log.error("a request from the ingress failed", exc_info=error)
    message = f"{describe(error)}; see `journalctl -u fleetspec-scheduler` on the host"
    return Refused(number=number, code="failed", message=message)


class RejectionLog:
    def __init__(self, pseudonyms: Pseudonyms) -> None:
        self._pseudonyms = pseudonyms
        self._logged: dict[tuple[str, str], float] = {}

    def note(self, rejected: Rejected) -> None:
        metrics.REFUSALS.labels(rejected.tenant, rejected.error).inc()
        # A flood of these would make the journal drop the lines that matter.
        kind, now = (rejected.tenant, rejected.error), time.monotonic()
        if now < self._logged.get(kind, 0) + 1:
            return
        self._logged[kind], to = now, rejected.address
        name = instance_name(to.tenant, to.agent, to.key) if to and to.agent else ""
        alias = self._pseudonyms.alias(name) or (to.id if to else "")
        about = logs.fields(
            action="request",
            outcome="failed",
            error=rejected.error,
            tenant=rejected.tenant,
            agent=to and to.agent,
            instance=alias,
            actor=rejected.actor,
            peer=rejected.peer,
        )
        detail = self._pseudonyms.conceal(rejected.detail, name)
        words = (alias or "-", rejected.peer, rejected.status, rejected.error, detail)
        log.warning("request %s from %s: %d %s. %s", *words, extra=about)
