"""`fleetspec agent show` and `agent logs`, and the crashes that `status` lists."""

import itertools
import re
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import msgspec

from fleetspec.cli import display, queries
from fleetspec.cli.options import HERE, AsJson, FleetPath, flag, option
from fleetspec.cli.queries import InstanceName
from fleetspec.contract import control

if TYPE_CHECKING:
    from fleetspec.client import Scheduler

_SHOWN_LINES = 20
_POLL_SECONDS = 1
_NO_TIME = "-".ljust(len(display.moment(0)))


class _Line(msgspec.Struct):
    at: float | None
    text: str  # with its line ending, unless that is yet to come


def show(name: InstanceName, fleet: FleetPath = HERE, as_json: AsJson = False) -> None:
    """Show an instance's state, crashes and last output, without waking it.

    An id may stand in place of the key.
    """
    from fleetspec.client import owners

    def ask(client: "Scheduler") -> tuple[list[_Line], control.InstanceInfo]:
        # Reading the log also collects the guest's latest report.
        lines = list(_lines(_read(client, name)))[-_SHOWN_LINES:]
        return lines, client.call(control.INSTANCE, control.Target(instance=name))

    lines, info = owners.ask_by_name_or_id(queries.reach(fleet), name, ask)
    if as_json:
        output = "".join(line.text for line in lines)
        display.print_json({**msgspec.structs.asdict(info), "last_output": output})
        return
    crashes, since = info.crashes, f" since {display.moment(info.since)}" if info.since else ""
    facts = {
        "Instance": f"{info.name} on {info.host}" + ", in the canary" * info.canary,
        "Id": info.id,
        "State": info.state + since + ", quarantined" * info.quarantined,
        "Thresholds": ", ".join(f"{key} {value:g}s" for key, value in info.thresholds.items()),
        "Restarts": _restarts(crashes),
        "Exit status": _exit_status(crashes),
        "Out-of-memory kills": str(crashes.out_of_memory_kills),
        "Last crash": crashes.last_at and display.moment(crashes.last_at),
        "Disk": "full" if crashes.disk_full else None,
        "Problem": info.problem,
        "Notice": info.notice,
    }
    display.say("\n".join(f"{key + ':':21}{value}" for key, value in facts.items() if value))
    print("\nLast output:" + " none" * (not lines), flush=True)
    _Printer(as_json=False, with_times=True).print(lines)


def logs(
    name: InstanceName,
    lines: Annotated[
        int | None, option("N", "Only the last N lines.", "--lines", "-n", min=1)
    ] = None,
    since: Annotated[str | None, option("TIME", "A time, or 2h for 2h ago.")] = None,
    follow: Annotated[bool, flag("--follow", "Print new output until interrupted.")] = False,
    no_times: Annotated[bool, flag("--no-times", "Print the agent's output alone.")] = False,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Print the agent's recent output, without waking it. An id may stand in place of the key.

    With --follow, --json prints one object for each line.
    """
    from fleetspec.client import owners

    start = display.parse_moment(since, "--since") if since else None
    printer = _Printer(as_json=as_json, with_times=not no_times)

    def print_all(client: "Scheduler") -> None:
        read = _read(client, name)
        wanted = [line for line in _lines(read) if start is None or (line.at or 0) >= start]
        wanted = wanted[-lines:] if lines else wanted
        if as_json and not follow:
            text = "".join(line.text for line in wanted)
            display.print_json({"instance": name, "text": text, "lines": wanted})
        else:
            printer.print(wanted)
        while follow:
            time.sleep(_POLL_SECONDS)
            read = _read(client, name, read.cursor)
            printer.print(list(_lines(read)))

    owners.ask_by_name_or_id(queries.reach(fleet), name, print_all)


def print_crashed(hosts: Sequence[control.HostStatus]) -> None:
    rows = [
        (
            report.instance,
            _restarts(report.crashes),
            _exit_status(report.crashes) or "",
            report.crashes.out_of_memory_kills,
            "full" if report.crashes.disk_full else "",
            report.last_output,
        )
        for host in hosts
        for report in host.crashed
    ]
    if rows:
        print()
        header = ("INSTANCE", "RESTARTS", "EXIT", "OOM KILLS", "DISK", "LAST OUTPUT")
        display.print_table(header, rows)
    if more := sum(host.more_crashed for host in hosts):
        print(f"and {more} more instances; see `fleetspec agent list --json`")


class _Printer:
    def __init__(self, *, as_json: bool, with_times: bool) -> None:
        self._as_json, self._with_times = as_json, with_times
        self._is_in_a_line = False

    def print(self, lines: Sequence[_Line]) -> None:
        for line in lines:
            text = line.text
            if self._as_json:
                text = msgspec.json.encode(line).decode() + "\n"
            elif self._with_times and not self._is_in_a_line:
                text = f"{display.moment(line.at) if line.at else _NO_TIME} {text}"
            self._is_in_a_line = not text.endswith("\n")
            display.write_output(text.encode())


def _read(client: "Scheduler", name: str, cursor: str = "") -> control.Logs:
    query = control.LogQuery(instance=name, after=cursor)
    return client.call(control.LOGS, query, timeout=queries.PATIENCE)


def _lines(read: control.Logs) -> Iterator[_Line]:
    times = itertools.chain(read.times, itertools.repeat(None))
    return map(_Line, times, re.findall(r"[^\n]*\n|[^\n]+", read.text))


def _restarts(crashes: control.Crashes) -> str:
    return f"{crashes.restarts}{', crash-looping' * crashes.looping}"


def _exit_status(crashes: control.Crashes) -> str | None:
    if (status := crashes.exit_status) is None:
        return "its VM ended" if crashes.restarts else None
    return f"signal {-status}" if status < 0 else str(status)
