"""Gathers one host's part of a bug report. A part that fails is noted, and the rest goes on."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fleetspec.client import HostClient
from fleetspec.contract import control, layout
from fleetspec.engine.scripts import script
from fleetspec.spec import Fleet
from fleetspec.ssh.errors import HostError, UnreachableError, printable
from fleetspec.troubleshooting import masking, redaction

_PARTS = ("facts", "units", "journal", "kernel")
_MOST_INSTANCES = 200
_MOST_LOGS = 20
_LOG_LINES = 100
_SECONDS = 60
# Without Python, a host has never been provisioned, and has no secret of ours.
_MASK = 'if command -v python3 >/dev/null; then exec python3 -IS -c "$@"; else exec cat; fi'


@dataclass
class Evidence:
    files: dict[str, str] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def getting(self, what: str) -> Iterator[None]:
        try:
            yield
        except UnreachableError:
            raise
        except HostError as error:
            self.gaps.append(f"{what}: {error.problem}")


def gather(client: HostClient, fleet: Fleet, *, agent_output: bool) -> Evidence:
    evidence, storage = Evidence(), client.host.storage.path
    # These come first, because a call to a stopped scheduler starts it.
    for part in _PARTS:
        with evidence.getting(f"{part}.txt"):
            evidence.files[f"{part}.txt"] = _output(client, script("evidence", part, storage))
    if journal := evidence.files.get("journal.txt"):
        evidence.files["journal.txt"] = redaction.journal_text(journal)
    names = redaction.Pseudonyms(fleet, ())
    with evidence.getting("status.json, instances.jsonl and guests.txt"):
        # Only a status from before the list has no user's key that the list lacks.
        status = client.call(control.STATUS, timeout=_SECONDS)
        instances = client.call(control.INSTANCES, timeout=_SECONDS)
        names = redaction.Pseudonyms(fleet, instances)
        _add_status(evidence, names, status, agent_output=agent_output)
        _add_instances(evidence, names, client, instances, agent_output=agent_output)
    for name in (f"{part}.txt" for part in _PARTS if f"{part}.txt" in evidence.files):
        evidence.files[name] = names.conceal(evidence.files[name])
    evidence.gaps = list(map(names.conceal, evidence.gaps))
    return _masked_on_host(client, evidence)


def _output(client: HostClient, argv: list[str], stdin: bytes = b"") -> str:
    result = client.run(argv, stdin=stdin, timeout=_SECONDS)
    if result.status:
        cause = printable(result.stderr).rpartition("\n")[2] or f"exit status {result.status}"
        raise HostError(client.host.name, cause)
    return result.stdout.decode(errors="replace")


def _add_status(
    evidence: Evidence,
    names: redaction.Pseudonyms,
    status: control.HostStatus,
    *,
    agent_output: bool,
) -> None:
    if not agent_output:
        crashed = (msgspec.structs.replace(each, last_output="") for each in status.crashed)
        status = msgspec.structs.replace(status, crashed=tuple(crashed))
    encoded = msgspec.json.encode(names.conceal_all(msgspec.to_builtins(status)))
    evidence.files["status.json"] = msgspec.json.format(encoded).decode() + "\n"


def _add_instances(
    evidence: Evidence,
    names: redaction.Pseudonyms,
    client: HostClient,
    instances: list[control.InstanceInfo],
    *,
    agent_output: bool,
) -> None:
    started = sorted((i for i in instances if i.id), key=_interest, reverse=True)
    records = (msgspec.to_builtins(info) | {"key": None} for info in started[:_MOST_INSTANCES])
    lines = (msgspec.json.encode(names.conceal_all(record)).decode() for record in records)
    evidence.files["instances.jsonl"] = "".join(f"{line}\n" for line in reversed(list(lines)))
    reports = []
    for info in filter(_is_troubled, started[:_MOST_LOGS]):
        alias = f"{info.tenant}/{info.agent}/{info.id}"
        with evidence.getting(f"the log of {alias}"):
            log = client.call(control.LOGS, control.LogQuery(instance=info.name)).text
            said = [f"console: {each}" for each in redaction.console_evidence(log)[-5:]]
            said += log.splitlines()[-_LOG_LINES:] if agent_output else []
            reports.append("\n".join([f"## {alias}", *said, ""]))
    evidence.files["guests.txt"] = "\n".join(reversed(reports))


def _is_troubled(info: control.InstanceInfo) -> bool:
    return bool(info.problem or info.crashes.last_at or info.state == "waking")


def _interest(info: control.InstanceInfo) -> tuple[bool, float]:
    return _is_troubled(info), max(info.crashes.last_at or 0, info.since or 0)


def _masked_on_host(client: HostClient, evidence: Evidence) -> Evidence:
    """The host may have secrets that this machine cannot read, or that the spec has dropped."""
    storage, source = client.host.storage.path, Path(masking.__file__).read_text()
    places = (layout.RELEASE_SECRETS, "refresh-tokens")
    directories = (f"{layout.CURRENT}/secrets", *(f"{storage}/{place}" for place in places))
    texts = {**evidence.files, **{str(n): gap for n, gap in enumerate(evidence.gaps)}}
    try:
        argv = ["sh", "-c", _MASK, "sh", source, *directories]
        answer = _output(client, argv, msgspec.json.encode(texts))
        done = msgspec.json.decode(answer, type=dict[str, str])
    except (HostError, msgspec.DecodeError) as error:
        cause = error.problem if isinstance(error, HostError) else error
        return Evidence(gaps=[f"everything, as its secrets could not be masked: {cause}"])
    gaps = [done.pop(str(n)) for n in range(len(evidence.gaps))]
    return Evidence(done, gaps)
