"""Runs a fleet's own testinfra files with pytest, over fleetspec's connections."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pytest
from testinfra.host import Host

from fleetspec.spec import Fleet
from fleetspec.spec.deploys import host_data

NO_HOST = "-"
_MOST_LINES = 12


class Finding(NamedTuple):
    host: str
    check: str
    status: Literal["passed", "failed", "skipped"]
    details: tuple[str, ...]


class _Plugin:
    """Gives each test every host in turn, and collects the reports."""

    def __init__(self, fleet: Fleet, hosts: Mapping[str, Host]) -> None:
        self.findings: dict[str, Finding] = {}
        self.files_with_tests: set[Path] = set()
        self._fleet, self._hosts = fleet, hosts
        self._subjects: dict[str, tuple[str, str]] = {}

    @pytest.fixture(scope="module")
    def _fleet_host(self, request: pytest.FixtureRequest) -> str:
        return str(request.param)

    @pytest.fixture(scope="module")
    def host(self, _fleet_host: str) -> Host:
        return self._hosts[_fleet_host]

    @pytest.fixture(scope="module")
    def host_data(self, _fleet_host: str) -> dict[str, object]:
        return host_data(self._fleet, self._fleet.hosts[_fleet_host])

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "_fleet_host" in metafunc.fixturenames:
            metafunc.parametrize("_fleet_host", list(self._hosts), indirect=True, scope="module")

    def pytest_itemcollected(self, item: Any) -> None:
        host = item.callspec.params.get("_fleet_host") if hasattr(item, "callspec") else None
        name = item.name.replace(f"[{host}]", "").replace(f"[{host}-", "[")
        file = os.path.relpath(item.path, self._fleet.directory)
        self._subjects[item.nodeid] = (host or NO_HOST, f"{file}::{name}")
        self.files_with_tests.add(item.path.resolve())

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._record(report, NO_HOST, report.nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        earlier = self.findings.get(report.nodeid)
        if (report.when == "call" or not report.passed) and not (
            earlier and earlier.status == "failed"
        ):
            self._record(report, *self._subjects[report.nodeid])

    def _record(self, report: Any, host: str, check: str) -> None:
        lines = [line[1:].strip() for line in report.longreprtext.split("\n") if line[:1] == "E"]
        if isinstance(report.longrepr, tuple):
            lines = [report.longrepr[2].removeprefix("Skipped: ")]
        details = tuple(filter(None, lines))[:_MOST_LINES]
        self.findings[report.nodeid] = Finding(host, check, report.outcome, details)


def run(fleet: Fleet, hosts: Mapping[str, Host]) -> Iterator[Finding]:
    plugin, output = _Plugin(fleet, hosts), io.StringIO()
    files = {name: (fleet.directory / name).resolve() for name in fleet.checks}
    top = os.path.commonpath([fleet.directory, *files.values()])
    # No setting or plugin of this machine's may choose other hosts, or leave a check out.
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS="")
    sys.dont_write_bytecode = True
    options = [
        "-c",
        os.devnull,
        f"--rootdir={top}",
        f"--confcutdir={top}",
        "-p",
        "no:cacheprovider",
    ]
    options += ["--import-mode=importlib", "--capture=sys", "--continue-on-collection-errors"]
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = pytest.main([*options, *map(str, files.values())], [plugin])
    yield from plugin.findings.values()
    if status == pytest.ExitCode.INTERRUPTED and "KeyboardInterrupt" in output.getvalue():
        raise KeyboardInterrupt
    if status not in (
        pytest.ExitCode.OK,
        pytest.ExitCode.TESTS_FAILED,
        pytest.ExitCode.NO_TESTS_COLLECTED,
    ):
        said = output.getvalue().strip().split("\n")[-_MOST_LINES:]
        yield Finding(NO_HOST, "checks", "failed", tuple(said))
        return
    for name, file in files.items():
        if (
            file not in plugin.files_with_tests
            and os.path.relpath(file, top) not in plugin.findings
        ):
            yield Finding(NO_HOST, name, "failed", ("it has no test; add a `def test_...(host)`",))
