"""`--limit`, progress, and `cache prune`."""

import json
import os
import subprocess
import sys
import time

import pytest

from fleetspec.cli import progress
from fleetspec.errors import UsageError
from fleetspec.images import cache
from fleetspec.placement.selection import select
from tests.support import specs
from tests.support.waiting import eventually

GROUPS = {"eu-1": "eu", "eu-2": "eu", "us-1": "us"}


def selected(*limits):
    hosts = {name: specs.host(name, group=group) for name, group in GROUPS.items()}
    fleet = specs.load(specs.document(hosts=hosts, groups={"eu": {}, "us": {}}))
    return " ".join(sorted(select(fleet.hosts.values(), limits)))


@pytest.mark.parametrize(
    ("limits", "hosts"),
    [
        (["eu"], "eu-1 eu-2"),
        (["*-1"], "eu-1 us-1"),
        (["eu-2, us"], "eu-2 us-1"),
        (["eu", "!eu-1"], "eu-2"),
        (["!eu"], "us-1"),
    ],
)
def test_a_limit_takes_hosts_groups_and_globs(limits, hosts):
    assert selected(*limits) == hosts


@pytest.mark.parametrize("limit", ["", "eu,", "eu-3", "eu,!eu-9", "!*"])
def test_a_limit_that_matches_nothing_never_means_everything(limit):
    with pytest.raises(UsageError):
        selected(limit)


def test_a_quiet_step_shows_that_it_is_alive(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    with progress.Reporter(as_json=True).working(lambda: {"alpha": 0.5}):
        said = []
        eventually(lambda: said.append(capsys.readouterr().out) or "\n" in "".join(said))
    event = json.loads("".join(said).partition("\n")[0])
    assert (event["event"], event["uploads"]) == ("waiting", {"alpha": 0.5})


def test_pruning_removes_what_was_used_longest_ago(empty_cache):
    def write(path):
        path.mkdir()
        (path / "file").write_bytes(os.urandom(2**20))

    def left():
        return sorted(path.name for path in empty_cache.glob("layers/[a-z]"))

    for days, name in enumerate("cba", start=1):
        os.utime(cache.entry("layers", name, write), (0, time.time() - days * 86400))
    cache.entry("layers", "a", write)
    assert (
        "would remove 3 items" in specs.run("cache", "prune", "--max-size", "0", "--dry-run").stdout
    )
    specs.run("cache", "prune", "--max-size", "2.5MiB")
    assert left() == ["a", "c"]
    specs.run("cache", "prune", "--older-than", "1h")
    assert left() == ["a"]

    other = [sys.executable, "-c", "from fleetspec.cli.main import main; main()", "cache", "prune"]
    done = subprocess.run([*other, "--max-size=0"], capture_output=True, text=True)
    assert "another fleetspec command uses it" in done.stderr and left() == ["a"]
