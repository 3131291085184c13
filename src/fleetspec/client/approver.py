"""Signs an approver's statements with their SSH key, and sends them to a host's ingress."""

import contextlib
import os
import ssl
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fleetspec.contract import actions, risk
from fleetspec.contract.actions import Shown, Signed, Statement
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.spec import Fleet, Host
from fleetspec.ssh.errors import HostError, printable

_INGRESS_SECONDS = 60


class Signer:
    def __init__(self, fleet: Fleet, path: Path | None) -> None:
        """Without `path`, use the first approver's key that ssh-agent or ~/.ssh has."""
        self._fleet = fleet
        listed = {
            risk.bare_key(person.public_key)
            for tenant in fleet.tenants.values()
            for group in tenant.approvers.values()
            for person in group.members.values()
            if person.public_key
        }
        found = [(_public_half(path), path)] if path else _available_keys()
        for self._key, self._path in found:
            if self._key in listed:
                return
        whose = f"{path} is not" if path else "no key in ssh-agent or ~/.ssh is"
        raise UsageError(
            f"{whose} the `public_key` of one of the `approvers`; name yours with --key"
        )

    def sign(self, host: str, statement: Statement) -> Signed:
        stamped = {"fleet": self._fleet.name, "host": host, "at": time.time()}
        content = msgspec.json.encode(msgspec.structs.replace(statement, **stamped))
        with tempfile.TemporaryDirectory() as scratch:
            # Given only the public half, ssh-keygen asks the agent.
            (public := Path(scratch, "key.pub")).write_text(f"{self._key}\n")
            options = ("-n", actions.SIGNATURE_NAMESPACE, "-f", self._path or public)
            signature = _ssh_keygen("-Y", "sign", *options, content=content)
        return Signed(statement=content, key=self._key, signature=signature)


def through_ingress(fleet: Fleet, host: Host, signed: Signed, ca: Path | None) -> list[Shown]:
    ingress = fleet.ingress
    if ingress is None:
        raise UsageError("the fleet has no `ingress`, so its hosts are reached over SSH alone")
    address = f"[{host.address}]" if ":" in host.address else host.address
    url = f"{'https' if ingress.tls else 'http'}://{address}:{ingress.port}{actions.APPROVALS_PATH}"
    try:
        trust = ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise UsageError(f"--ca {ca}: {error.strerror}; name a file of PEM certificates") from None
    request = urllib.request.Request(url, msgspec.json.encode(signed))
    try:
        with urllib.request.urlopen(request, timeout=_INGRESS_SECONDS, context=trust) as reply:
            return msgspec.json.decode(reply.read(), type=list[Shown])
    except urllib.error.HTTPError as error:
        problem = f"its ingress answered with status {error.code}; run `fleetspec apply`"
        with contextlib.suppress(ValueError, KeyError):
            problem = msgspec.json.decode(error.read(), type=dict[str, str])["message"]
    except (OSError, ValueError) as error:
        cause = getattr(error, "reason", error)
        untrusted = isinstance(cause, ssl.SSLCertVerificationError)
        remedy = "name its CA with --ca" if untrusted else "check the network and the address"
        problem = f"{url}: {cause}; {remedy}"
    raise HostError(host.name, printable(problem))


def _available_keys() -> Iterator[tuple[str, Path | None]]:
    if os.environ.get("SSH_AUTH_SOCK"):
        held = subprocess.run(["ssh-add", "-L"], capture_output=True, text=True, check=False)
        yield from ((risk.bare_key(line), None) for line in held.stdout.splitlines())
    for public in sorted(Path.home().glob(".ssh/*.pub")):
        if public.with_suffix("").exists():
            yield risk.bare_key(public.read_text(errors="replace")), public.with_suffix("")


def _public_half(path: Path) -> str:
    """Return the public key. The .pub file is preferred, because it needs no passphrase."""
    public = path if path.suffix == ".pub" else Path(f"{path}.pub")
    text = public.read_text(errors="replace") if public.exists() else _ssh_keygen("-y", "-f", path)
    return risk.bare_key(text)


def _ssh_keygen(*arguments: str | Path, content: bytes = b"") -> str:
    done = subprocess.run(["ssh-keygen", *arguments], input=content, capture_output=True)
    if done.returncode:
        said = printable(done.stderr.decode(errors="replace").strip().splitlines()[-1])
        raise FleetspecError(f"ssh-keygen could not use your key: {said}; name another with --key")
    return done.stdout.decode()
