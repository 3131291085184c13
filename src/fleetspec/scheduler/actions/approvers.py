"""Identifies approvers by token or by signature. Only the current spec says who may decide."""

import asyncio
import hmac
import re
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from fleetspec.contract import actions
from fleetspec.contract.actions import Signed, Statement
from fleetspec.contract.risk import Approver
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError, describe
from fleetspec.scheduler.system.release import Release

_TOKEN = re.compile(rb"[!-~]{16,4096}")
_VERIFY_SECONDS = 60
_MOST_WAITING = 16


class Seat(NamedTuple):
    tenant: str
    group: str
    member: str


class Stranger(OperationError):
    def __init__(self, message: str) -> None:
        super().__init__("unauthorized", message)


def check_tokens(release: Release) -> None:
    """Raise if an approver's token is shared with another person, a client or an agent."""
    others = {t.strip() for x in release.tenants.values() for ts in x.tokens.values() for t in ts}
    others |= {s.strip() for agent in release.agents.values() for s in agent.secrets.values()}
    owners: dict[bytes, str] = {}
    for name, tenant in release.tenants.items():
        for (group, member), token in tenant.approver_tokens.items():
            shared = token in others or owners.setdefault(token, member) != member
            if shared or not _TOKEN.fullmatch(token):
                raise OperationError(
                    "invalid",
                    f"the token of the approver {name}/{group}/{member} must be 16 to 4096 ASCII "
                    "characters that nobody else has; make one with `openssl rand -hex 32`",
                )


def by_token(release: Release, token: bytes) -> list[Seat]:
    seats = [
        Seat(name, group, member)
        for name, tenant in release.tenants.items()
        for (group, member), known in tenant.approver_tokens.items()
        if hmac.compare_digest(known, token)
    ]
    if not seats:
        raise Stranger("that is not the token of an approver on this host")
    return seats


class Signatures:
    """Checks signatures with ssh-keygen, so that every type of key works, and one at a time."""

    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._verifying = asyncio.Lock()
        self._waiting = 0

    async def open(self, signed: Signed) -> tuple[list[Seat], Statement]:
        config = self._manager.release.host
        seats = [seat for seat, person in self._people() if person.public_key == signed.key]
        if not (seats and await self._verify(signed)):
            raise Stranger("that is not signed by the key of an approver on this host")
        statement = read(signed.statement)
        if (statement.fleet, statement.host) != (config.fleet, config.host):
            raise Stranger("that was signed for another fleet or host")
        if not abs(time.time() - statement.at) <= actions.SIGNATURE_SECONDS:
            raise Stranger("that signature is not of the last five minutes; check your clock")
        return seats, statement

    def _people(self) -> Iterator[tuple[Seat, Approver]]:
        for name, tenant in self._manager.release.tenants.items():
            for group, approvers in tenant.config.approvers.items():
                for member, person in approvers.members.items():
                    yield Seat(name, group, member), person

    async def _verify(self, signed: Signed) -> bool:
        if self._waiting >= _MOST_WAITING:
            raise OperationError("limited", "too many signatures are being checked; try again")
        self._waiting += 1
        try:
            async with self._verifying:
                with self._manager.storage.temporary_directory() as scratch:
                    (scratch / "signers").write_text(f"approver {signed.key}\n")
                    (scratch / "signature").write_text(signed.signature, errors="replace")
                    command = ["ssh-keygen", "-Y", "verify", "-f", "signers", "-I", "approver"]
                    command += ["-n", actions.SIGNATURE_NAMESPACE, "-s", "signature"]
                    done = await asyncio.to_thread(
                        subprocess.run,
                        command,
                        input=signed.statement,
                        cwd=scratch,
                        capture_output=True,
                        timeout=_VERIFY_SECONDS,
                    )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise OperationError("failed", f"cannot check a signature: {describe(error)}") from None
        finally:
            self._waiting -= 1
        return done.returncode == 0


def read_signed(content: bytes) -> Signed:
    try:
        return msgspec.json.decode(content, type=Signed)
    except (ValueError, RecursionError):
        raise Stranger("send an approver's token, or a signed statement") from None


def read(content: bytes) -> Statement:
    try:
        return msgspec.json.decode(content, type=Statement)
    except (ValueError, RecursionError) as error:
        raise OperationError("invalid", f"that is not an approver's statement: {error}") from None
