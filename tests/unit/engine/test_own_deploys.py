"""A fleet's own deploys, run by the real pyinfra on this machine's shell, inside tmp_path."""

import subprocess
from types import SimpleNamespace

import pytest

from fleetspec import spec
from fleetspec.engine import own_deploys, runner
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.intent import Intent
from fleetspec.rollout import fleet_deploys
from fleetspec.rollout.target import Interrupted, Target
from fleetspec.spec.deploys import host_data
from fleetspec.spec.secrets import resolve
from fleetspec.ssh.connection import Result
from fleetspec.ssh.errors import HostError
from tests.support import specs

SECRET = "planted 'deploy' secret"
HEADER = "from pyinfra import host, local\nfrom pyinfra.operations import files, server\n"
TUNE = """\
made = files.template(src="templates/motd.j2", dest=f"{host.data.top}/motd")
server.shell(name="count", commands=[f"echo >> {host.data.top}/count"], _if=made.did_change)
"""
OWN_OPERATION = """\
from pyinfra.api import operation
from pyinfra.operations import pip
@operation()
def own(key, user):
    yield "true"
"""


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)

    def run_here(argv, stdin=b"", timeout=None):
        done = subprocess.run(argv, input=stdin, capture_output=True)
        return Result(done.returncode, done.stdout, done.stderr)

    def planned(code, applied=False, errors=()):
        # Each text gets its own file, because compiled code is kept for the process.
        name = f"deploys/tune{abs(hash(code))}.py"
        specs.write(tmp_path, HEADER + code, name)
        specs.write(
            tmp_path, "{{ host.name }} in {{ host.data.group }}", "deploys/templates/motd.j2"
        )
        deploys = {"before": [name], "data": {"top": str(tmp_path)}}
        deploys["secrets"] = {"token": {"env": "TOKEN"}}
        fleet = spec.load(specs.write(tmp_path, specs.document(deploys=deploys)))
        host = fleet.hosts["alpha"]
        connector = runner.start([host])["alpha"]
        connector.connection, connector.host.connected = SimpleNamespace(run=run_here), True
        own_deploys.describe(connector, host_data(fleet, host), host.group)
        target = Target(Intent(fleet, *[None] * 7), "alpha", connector)
        target.observed = SimpleNamespace(
            applied=applied and SimpleNamespace(deploys=host.deploys.digest)
        )
        state = "failed" if errors else "unchanged"
        target.plan = HostPlan(host="alpha", group="default", state=state, errors=errors)
        fleet_deploys.add_to_plan(target, {r: resolve(r) for r in host.deploys.secrets.values()})
        return target

    return planned


def titles(target):
    return [title.partition(".py:")[2] for title in target.plan.deploys]


def test_a_plan_changes_nothing_an_apply_converges_and_drift_is_found(planned, tmp_path):
    target, motd = planned(TUNE), tmp_path / "motd"
    assert titles(target) == [f"3: files.template {motd}", "4: count"]
    assert "+alpha in default" in "".join(fleet_deploys.changed_lines(target))
    assert target.plan.has_changes and not target.plan.drift and not motd.exists()
    assert fleet_deploys.run(target, "before") and not fleet_deploys.run(target, "before")
    assert (motd.read_text(), (tmp_path / "count").read_text()) == ("alpha in default", "\n")
    assert planned(TUNE, applied=True).plan.state == "unchanged"
    motd.write_text("edited")
    assert planned(TUNE, applied=True).plan.drift == (fleet_deploys.DRIFT,)


def test_a_deploy_can_include_a_file(planned, tmp_path):
    specs.write(
        tmp_path,
        HEADER + "server.shell(name=host.data.word, commands='true')",
        "deploys/tasks/a.py",
    )
    assert titles(planned("local.include('tasks/a.py', {'word': 'hello'})")) == [
        "3: tasks/a.py | hello"
    ]


@pytest.mark.parametrize(
    "content", ["host.data.token, mode='644'", "'planted elsewhere', mode='600'"]
)
def test_a_diff_hides_secrets_and_private_files(planned, content):
    text, mode = content.split(", ")
    code = f"import io\nfiles.put(src=io.StringIO({text}), dest=host.data.top + '/f', {mode})"
    (line,) = fleet_deploys.changed_lines(planned(code))
    assert line.endswith("so its lines are not shown")


@pytest.mark.parametrize(
    ("code", "title"),
    [
        ("own(key='planted', user='planted')", "own"),
        ("server.shell('user=planted true')", "server.shell"),
        ("pip.packages(packages=['tqdm', 'git+file://planted@/a'], pip='true')", "packages tqdm"),
        ("files.directory(f'{host.data.top}/{host.data.token}')", "/[secret]"),
        ("server.shell(name='.' * 150 + host.data.token, commands='true')", ".[secret]"),
    ],
)
def test_a_title_shows_no_argument_that_may_be_secret(planned, code, title):
    (shown,) = titles(planned(OWN_OPERATION + code))
    assert shown.endswith(title) and "planted" not in shown


@pytest.mark.parametrize("error", ["ValueError", "KeyError", "FleetspecError"])
def test_an_error_shows_no_secret(planned, monkeypatch, error):
    monkeypatch.setenv("TOKEN", "planted  with\ttwo gaps")
    with pytest.raises(HostError, match=r"\[secret\]") as raised:
        planned(f"from fleetspec.errors import *\nraise {error}(host.data.token)")
    assert "planted" not in str(raised.value)


def test_an_error_without_a_message_is_no_interrupt(planned):
    with pytest.raises(HostError, match=r"\.py:4: UsageError"):
        planned("from fleetspec.errors import UsageError\nraise UsageError")


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("\nundefined", r"\.py:4: NameError"),
        ("if True", r"\.py: SyntaxError: .*line 3"),
        ("raise SystemExit(host.data.token)", r"\.py:3: SystemExit: \[secret\]"),
        ("files.put(src='none', dest='/none')", r"\.py:3: .*No such file"),
        ("server.shell(commands='true', _run_once=True)", "`_run_once` is not carried out"),
    ],
)
def test_a_broken_deploy_fails_the_plan_with_its_line(planned, code, said):
    with pytest.raises(HostError, match=said):
        planned(code)


def test_a_failed_command_is_reported_without_the_secret(planned):
    code = "server.shell(name='log in', commands='cat >&2; false', _stdin=host.data.token)"
    with pytest.raises(HostError, match=r"\.py:3: log in failed: \[secret\]; fix"):
        fleet_deploys.run(planned(code), "before")


def test_an_interrupt_stops_before_the_next_operation(planned, tmp_path):
    target = planned(TUNE)
    target.progress.should_stop = lambda: True
    with pytest.raises(Interrupted):
        fleet_deploys.run(target, "before")
    assert not (tmp_path / "motd").exists()


def test_a_failed_preflight_waits_only_for_pending_operations(planned):
    waiting = planned(TUNE, errors=("no KVM",)).plan
    assert waiting.has_changes and waiting.awaits_deploys and "no KVM" in waiting.warnings[0]
    assert planned("", errors=("no KVM",)).plan.errors == ("no KVM",)


@pytest.mark.parametrize(
    ("deploys", "said"),
    [
        ({"after": ["none.py"]}, "`none.py` is not a file"),
        ({"after": ["firewal"]}, "is no deploy"),
        ({"after": ["firewall"], "data": {"firewall_tcp_ports": "22; flush"}}, "is not valid"),
        ({"after": ["firewall"], "data": {"address": "x"}}, "fleetspec sets `address`"),
        ({"after": ["encrypted-storage"]}, "put it in `before`"),
        ({"before": ["encrypted-storage"]}, "has no passphrase"),
        ({"data": {"a": "b"}}, "no deploy reads this"),
    ],
)
def test_the_spec_refuses_deploys_that_could_not_run(deploys, said):
    assert any(said in message for _, message in specs.problems(specs.document(deploys=deploys)))
