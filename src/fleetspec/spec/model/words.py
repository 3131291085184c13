"""Names, paths and addresses. Those that reach a path, a unit or a command are restricted."""

import ipaddress
import posixpath
import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, GetPydanticSchema

from fleetspec.contract import layout
from fleetspec.policy import cron, egress
from fleetspec.policy.egress import DNS_NAME
from fleetspec.spec.model.base import scalar
from fleetspec.spec.problems import shown

RESERVED_PREFIX = "FLEETSPEC_"
VARIABLE = r"[A-Za-z_][A-Za-z0-9_]{0,127}"
_USER = r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}"
_HOP = rf"(?:{_USER}@)?(?:{DNS_NAME}|\[[0-9A-Fa-f:.]+\])(?::[1-9][0-9]{{0,4}})?"
# The scheduler owns all of its storage directory, and makes it private.
_SHARED_DIRS = {
    *("/home", "/media", "/mnt", "/opt", "/root", "/srv", "/tmp"),
    *("/var", "/var/cache", "/var/lib", "/var/log", "/var/tmp"),
}
_SYSTEM_DIRS = {"bin", "boot", "dev", "etc", "lib", "lib64", "proc", "run", "sbin", "sys", "usr"}


def matching(pattern: str, title: str, advice: str, *, echo: bool = True) -> GetPydanticSchema:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{shown(text) if echo else 'this'} is not a valid {title}; {advice}")
        return text

    return scalar(parse, title, pattern=f"^(?:{pattern})$")


def _unreserved(name: str) -> str:
    if name.upper().startswith(RESERVED_PREFIX):
        raise ValueError(f"names that start with {RESERVED_PREFIX} are reserved; choose another")
    return name


def _address(text: str) -> str:
    try:
        if "%" not in text:
            return str(ipaddress.ip_address(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        if re.fullmatch(DNS_NAME, text) and not re.fullmatch(r"[0-9.]+", text):
            return text
    raise ValueError(
        f"{shown(text)} is not a host name or an IP address; "
        "give only that, and put the user and the port under `ssh`"
    )


def _guest_path(text: str) -> str:
    if not text.startswith("/") or ".." in text.split("/") or not text.isprintable():
        raise ValueError(f"{shown(text)} is not a plain absolute path; write one such as /data")
    return posixpath.normpath("/" + text.lstrip("/"))


def _copy_target(text: str) -> str:
    path = _guest_path(text)
    return f"{path.rstrip('/')}/" if text.endswith("/") else path


def _persist_path(text: str) -> str:
    path = _guest_path(text)
    if path.split("/")[1] in ("", "dev", "proc", "run", "sys"):
        raise ValueError(f"{shown(text)} cannot be kept across images; name a path such as /data")
    return path


def _storage_path(text: str) -> str:
    if not re.fullmatch(r"/[A-Za-z0-9_./-]*", text) or ".." in text.split("/"):
        raise ValueError(
            f"{shown(text)} is not a plain absolute path; use only letters, digits and _ . - /"
        )
    path = _guest_path(text)
    if path == "/" or path in _SHARED_DIRS or path.split("/")[1] in _SYSTEM_DIRS:
        raise ValueError(
            f"{shown(text)} belongs to the system; "
            f"name a directory for fleetspec alone, such as {layout.DEFAULT_STORAGE}"
        )
    excess = len(layout.longest_socket_path(path)) - layout.MAX_SOCKET_PATH
    if excess > 0:
        raise ValueError(
            f"is too long for the sockets under it; use at most {len(path) - excess} characters"
        )
    return path


def parse_local_path(text: str) -> str:
    if not text or not text.isprintable() or len(text) > 1024:
        raise ValueError("is not a usable path; write one on a single line")
    return text


def parse_url(text: str, schemes: tuple[str, ...] = ("https", "http")) -> str:
    try:
        parts = urlsplit(text)
        valid = parts.scheme in schemes and (parts.hostname or parts.scheme == "file")
        valid = valid and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"[!-~]+", text):
        raise ValueError(f"is not a valid URL; write one that starts with {schemes[0]}://")
    if parts.password is not None:
        raise ValueError("holds a password; take it out of the URL, which is not kept secret")
    return text


def _egress(text: str) -> str:
    try:
        target, port = egress.parse(text)
    except ValueError as error:
        raise ValueError(f"{shown(text)} {error}") from None
    if isinstance(target, str):
        what = "the host itself" if target == "localhost" else None
    else:
        what = egress.forbidden(target[0], target[-1])
    if what:
        raise ValueError(f"{shown(text)} is {what}, which is always denied; remove it")
    return f"[{target}]:{port}" if ":" in str(target) else f"{target}:{port}"


def parse_destination(text: str) -> str:
    """Unlike a rule, a destination is one name or address, and may be one that is always denied."""
    try:
        target, _ = egress.parse(text)
    except ValueError as error:
        raise ValueError(f"{shown(text)} {error}") from None
    if "*" in text or (not isinstance(target, str) and target.num_addresses > 1):
        raise ValueError(f"{shown(text)} is not one destination; name one host or address")
    return text


def _command(value: Any) -> Any:
    if not isinstance(value, list) or not value or value[0] == "":
        raise ValueError("must list a program and its arguments; write it as [program, argument]")
    return value


Text = Annotated[str, scalar(str, "text", type=["string", "number", "boolean"])]
_NAME_ADVICE = "use up to 63 lower-case letters, digits, {}- and _, starting with a letter or digit"
Name = Annotated[str, matching(r"[a-z0-9][a-z0-9_-]{0,62}", "name", _NAME_ADVICE.format(""))]
HostName = Annotated[
    str, matching(r"[a-z0-9][a-z0-9_.-]{0,62}", "name", _NAME_ADVICE.format("dots, "))
]
Label = Annotated[
    str, matching(r"[A-Za-z0-9][A-Za-z0-9_./-]{0,127}", "label", "use letters, digits and _ . / -")
]
Variable = Annotated[
    str,
    matching(
        VARIABLE, "variable name", "write NAME: value, with letters, digits and _", echo=False
    ),
    AfterValidator(_unreserved),
]
EnvName = Annotated[
    str,
    matching(
        r"[A-Za-z_][A-Za-z0-9_.-]{0,127}",
        "variable name",
        "write NAME: value, with letters, digits and _ . -",
        echo=False,
    ),
    AfterValidator(_unreserved),
]
Header = Annotated[
    str, matching(r"[A-Za-z0-9_-]{1,64}", "header name", "use letters, digits and -", echo=False)
]
User = Annotated[str, matching(_USER, "user name", "use letters, digits and _ . -", echo=False)]
Jump = Annotated[
    str, matching(rf"{_HOP}(?:,{_HOP})*", "jump host", "write [USER@]HOST[:PORT]", echo=False)
]
PublicKey = Annotated[
    str,
    matching(
        r"(?:ssh|ecdsa|sk)-[a-z0-9@.-]+ AAAA[A-Za-z0-9+/]+={0,2}(?: [ -~]*)?",
        "public key",
        "paste the line of a .pub file, such as ssh-ed25519 AAAA...",
        echo=False,
    ),
]
Address = Annotated[str, scalar(_address, "address")]
GuestPath = Annotated[str, scalar(_guest_path, "absolute path")]
CopyTarget = Annotated[str, scalar(_copy_target, "absolute path")]
PersistPath = Annotated[str, scalar(_persist_path, "absolute path")]
StoragePath = Annotated[str, scalar(_storage_path, "absolute path")]
LocalPath = Annotated[str, scalar(parse_local_path, "path")]
Url = Annotated[str, scalar(parse_url, "URL")]
Mirror = Annotated[str, scalar(lambda text: parse_url(text, ("https", "http", "file")), "URL")]
Egress = Annotated[str, scalar(_egress, "destination:port")]
Cron = Annotated[str, scalar(cron.parse, "cron schedule")]
Command = Annotated[tuple[Text, ...], BeforeValidator(_command)]
