"""Reads the secrets that a spec refers to. No error holds a value, or a command's output."""

import contextlib
import hmac
import json
import logging
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fleetspec.contract import layout
from fleetspec.errors import FleetspecError
from fleetspec.spec.problems import Position, SpecError
from fleetspec.spec.reader import parse
from fleetspec.spec.text import MAX_FILE_BYTES, decode
from fleetspec.spec.transport import is_cleartext
from fleetspec.spec.tree import Map

log = logging.getLogger(__name__)

MAX_SECRET_BYTES = 64 * 2**10
COMMAND_TIMEOUT = 120


class SecretError(FleetspecError):
    """A secret cannot be read."""


# What each command has printed or why it failed, by its directory and its words.
Outputs = dict[tuple[str, ...], bytes | str]


@dataclass(frozen=True)
class SecretRef:
    """Equal references name the same secret within one fleet."""

    kind: Literal["env", "file", "command"]
    source: tuple[str, ...]  # the variable, the path as written, or the command
    directory: Path = field(compare=False)
    position: Position = field(compare=False)
    is_tenant_key: bool = False
    derived: str = ""  # if set, the value is an HMAC of this purpose, keyed by the secret
    needs_tls: bool = False  # it is a URL, and its section does not say `insecure`
    is_text: bool = False  # it is re-encoded as UTF-8, and loses all final line endings
    within: str = ""  # where a command runs, from the fleet's directory
    key: str = ""  # if set, the source is a YAML document, and this is the secret's key in it
    outputs: Outputs = field(default_factory=dict, compare=False, repr=False)  # one per fleet

    @property
    def origin(self) -> tuple[object, ...]:
        """What decides its value, however that is then used."""
        if self.kind == "file":
            path = self.directory / os.path.expanduser(self.source[0])
            return self.kind, os.path.normpath(path), self.key
        return self.kind, self.source, self.within, self.key

    def __str__(self) -> str:
        # A command's arguments may themselves be sensitive.
        return f"{self.kind} {self.source[0]}"


def resolve(reference: SecretRef) -> bytes:
    """Return the secret without one final line ending, so that all kinds of source agree."""
    read = {"env": _from_env, "file": _from_file, "command": _from_command}[reference.kind]
    value = read(reference)
    if reference.key:
        value = _value_in(reference, value)
    if len(value) > MAX_SECRET_BYTES:
        raise _error(reference, f"is over {MAX_SECRET_BYTES >> 10}KiB; check the reference")
    if reference.is_text:
        with contextlib.suppress(UnicodeError):
            value = value.decode(json.detect_encoding(value)).encode()
        value = value.rstrip(b"\r\n")
    elif value.endswith(b"\n"):
        value = value[:-1].removesuffix(b"\r")
    if not value:
        raise _error(reference, "is empty; give it a value")
    if reference.is_tenant_key and len(value) < layout.MIN_TENANT_KEY_BYTES:
        raise _error(
            reference,
            f"is too short for a tenant key, which needs {layout.MIN_TENANT_KEY_BYTES} bytes; "
            "make one with `openssl rand -hex 32`",
        )
    if reference.needs_tls and is_cleartext(value.decode(errors="replace")):
        raise _error(
            reference,
            "is an http:// URL, so it would cross the network unencrypted; "
            "use https://, or add `insecure: true` beside it if the network is private",
        )
    if reference.derived:
        purpose = f"fleetspec/1/{reference.derived}".encode()
        return hmac.new(value.strip(), purpose, "sha256").hexdigest().encode()
    return value


def _error(reference: SecretRef, complaint: str) -> SecretError:
    return SecretError(f"{reference.position}: the secret from {reference} {complaint}")


def _from_env(reference: SecretRef) -> bytes:
    if reference.source[0] not in os.environ:
        raise _error(reference, "is not set; export that variable")
    return os.fsencode(os.environ[reference.source[0]])


def _from_file(reference: SecretRef) -> bytes:
    try:
        with (reference.directory / os.path.expanduser(reference.source[0])).open("rb") as file:
            return file.read((MAX_FILE_BYTES if reference.key else MAX_SECRET_BYTES) + 1)
    except OSError as error:
        complaint = f"cannot be read ({error.strerror}); put it there, or fix the path"
        raise _error(reference, complaint) from None


def _from_command(reference: SecretRef) -> bytes:
    command = (reference.within, *reference.source)
    if command not in reference.outputs:
        reference.outputs[command] = _run(reference)
    if isinstance(output := reference.outputs[command], str):
        raise _error(reference, output)
    return output


def _run(reference: SecretRef) -> bytes | str:
    """Return the command's output, or a complaint."""
    log.info("running %s, for a secret", reference.source[0])
    try:
        result = subprocess.run(
            reference.source,
            cwd=reference.directory / os.path.expanduser(reference.within),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=COMMAND_TIMEOUT,
        )
    except OSError as error:
        return f"cannot be run ({error.strerror}); install the program, or fix its name"
    except subprocess.TimeoutExpired:
        return f"did not come within {COMMAND_TIMEOUT}s; run the command yourself to see why"
    if result.returncode:
        return f"failed with status {result.returncode}; run the command yourself to see why"
    return result.stdout


def _value_in(reference: SecretRef, document: bytes) -> bytes:
    try:
        node, problems = parse(decode(document, ""), "")
    except SpecError as error:
        node, problems = None, list(error.problems)
    if problems or len(document) > MAX_FILE_BYTES:
        line = f" at line {problems[0].position.line}" if problems else ""
        raise _error(reference, f"cannot be read as YAML or JSON{line}; fix it, or remove `field`")
    is_flat = isinstance(node, Map) and reference.key in node
    for key in [reference.key] if is_flat else reference.key.split("."):
        node = node.get(key) if isinstance(node, Map) else None
    if not isinstance(node, str):
        raise _error(reference, f"has no value under `{reference.key}`; correct `field`")
    return node.encode()
