"""`status --bundle`, with secrets and users' data planted in all that a host says."""

import base64
import json
import stat
import subprocess
import tarfile
from pathlib import Path

import pytest

from fleetspec import spec
from fleetspec.client import UnreachableError, fleet
from fleetspec.contract import control, layout
from fleetspec.spec import credentials
from fleetspec.ssh.connection import Result
from fleetspec.ssh.errors import SchedulerDownError
from fleetspec.troubleshooting import bug_report, secret_references
from tests.support import specs
from tests.support.command import CHECKOUT

# Nothing that a bundle must leave out lacks this word.
PLANTED = "planted"
LOCAL, ON_HOST = f"{PLANTED}-local-key-0123456789abcdef", f'{PLANTED} "on" the/host'
USER, ID = f"{PLANTED} user@example.org", "0123456789abcdef"
NAME = f"sales/clerk/{USER}"
JOURNAL = f"""\
host fleetspec[7]: wake sales/clerk/{ID}: ok in 0.05 s, by scheduler. generation 2
host fleetspec[7]: a library said {LOCAL}, {json.dumps(ON_HOST)} and {ON_HOST}
host fleetspec[7]: it sent {base64.b64encode(ON_HOST.encode()).decode()}
host fleetspec[7]: cannot reach postgres://me:{PLANTED}@db.example/x or https://hook.example/{PLANTED}
host fleetspec[7]: call sales/desk: ok in 0.10 s, by agent. billing GET /customers/{PLANTED}
host fleetspec[7]: request sales/desk from {PLANTED}: 401 unauthorized. no token
host fleetspec[7]: sales/desk was denied {PLANTED}.example:443: not in its egress
host fleetspec[7]: sleep sales/clerk/an erased {PLANTED} user: ok
"""
LOG = (
    f"my user said {PLANTED}, and my token is {ON_HOST}\n"
    f"fleetspec: its guest did not answer; its console said: {PLANTED} BUG: soft lockup - CPU#0 "
    f"[{PLANTED}:99] RIP: 0010:queued_spin_lock_slowpath+0x1d/0x2c0 {PLANTED}\n"
)


class Host:
    """The program that masks a host's secrets is the real one."""

    journal = JOURNAL
    faults = frozenset()

    def __init__(self, host):
        if host.name == "beta":
            raise UnreachableError(host.name, "cannot reach it")
        self.host = host

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def run(self, argv, stdin=b"", timeout=None):
        part = argv[4] if argv[0] == "bash" else "masking"
        if part in self.faults:
            return Result(1, b"", b"it broke")
        if part != "masking":
            return Result(0, (self.journal if part == "journal" else part).encode(), b"")
        argv = [word.replace(layout.CURRENT, str(Path.cwd())) for word in argv]
        done = subprocess.run(argv, input=stdin, capture_output=True)
        return Result(done.returncode, done.stdout, done.stderr)

    def call(self, call, request=None, timeout=None):
        if "scheduler" in self.faults:
            raise SchedulerDownError("alpha", "the scheduler is not running")
        crashes = control.Crashes(restarts=1, last_at=5)
        where = {"tenant": "sales", "agent": "clerk", "host": "alpha", "state": "stopped"}
        problem = f"{NAME} is not coherent"
        return {
            "logs": control.Logs(text=LOG),
            "instances": [
                control.InstanceInfo(name=NAME, key=USER, id=ID, problem=problem, **where)
            ],
            "status": control.HostStatus(
                host="alpha",
                health=control.Health(version="1", digest="d", runtime="r"),
                firecracker_version="1.16.2",
                instances={"stopped": 1},
                free_bytes=1,
                warnings=(),
                problems=(problem,),
                crashed=(control.CrashReport(instance=NAME, crashes=crashes, last_output=PLANTED),),
            ),
        }[call.name]


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    desk = {
        "env": {"TOKEN": "${var.word}"},
        "secrets": {"KEY": {"command": ["false", PLANTED]}},
        "hooks": {"verify": ["check", f"--password={PLANTED}"]},
        "health": f"/ready?token={PLANTED}",
    }
    clerk = {"per_user": {"max": 5}, "canary": {"image": "next", "keys": [f"{PLANTED}-user"]}}
    document = specs.document({"clerk": clerk, "desk": desk}, ("alpha", "beta"))
    document["vars"] = {"word": PLANTED}
    debian = {"run": [f"login {PLANTED}"], "mirror": f"https://mirror.example/{PLANTED}/debian"}
    document["images"]["next"] = {"debian": debian, "command": ["serve", PLANTED]}
    specs.write(tmp_path, ON_HOST, "secrets/tenants/sales/token")
    monkeypatch.chdir(specs.write(tmp_path, document))
    monkeypatch.setenv("SALES_KEY", LOCAL)
    monkeypatch.setattr(fleet, "HostClient", Host)

    def write(*options):
        done = specs.run("status", "--bundle", "report.tgz", *options)
        assert "Wrote report.tgz" in done.stdout, done.stderr
        with tarfile.open("report.tgz") as tar:
            files = {e.name.partition("/")[2]: tar.extractfile(e).read().decode() for e in tar}
        return done, files

    return write


def test_a_bundle_has_the_evidence_and_no_secret_or_users_data(bundle):
    done, files = bundle("--limit", "alpha")
    assert (done.returncode, files["missing.txt"]) == (0, "")
    assert [line for text in files.values() for line in text.split("\n") if PLANTED in line] == []
    assert stat.S_IMODE(Path("report.tgz").stat().st_mode) == 0o600
    status, journal = json.loads(files["hosts/alpha/status.json"]), files["hosts/alpha/journal.txt"]
    assert status["problems"] == [f"sales/clerk/{ID} is not coherent"]
    assert f"wake sales/clerk/{ID}: ok in 0.05 s, by scheduler. generation 2\n" in journal
    assert "it sent [secret]\n" in journal and "postgres://db.example/[omitted]" in journal
    assert "soft lockup queued_spin_lock_slowpath+0x1d/0x2c0\n" in files["hosts/alpha/guests.txt"]
    assert "{env: SALES_KEY}" in files["spec.yaml"] and "pydantic " in files["versions.txt"]


def test_agents_output_comes_only_when_asked_for_and_without_secrets(bundle):
    guests = bundle("--agent-output")[1]["hosts/alpha/guests.txt"]
    assert f"my user said {PLANTED}, and my token is [secret]\n" in guests


def test_it_says_what_it_could_not_get_from_which_host(bundle, monkeypatch):
    monkeypatch.setattr(Host, "faults", {"scheduler", "kernel"})
    done, files = bundle()
    gaps = [
        "alpha: kernel.txt: it broke",
        "alpha: status.json, instances.jsonl and guests.txt: the scheduler is not running",
        "beta: everything: cannot reach it",
    ]
    assert (done.returncode, files["missing.txt"].splitlines()) == (1, gaps)
    assert all(gap in done.stderr for gap in gaps)
    assert "wake" in files["hosts/alpha/journal.txt"] and PLANTED not in str(files)


def test_what_cannot_be_masked_is_left_out(bundle, monkeypatch):
    monkeypatch.setattr(Host, "faults", {"masking"})
    done, files = bundle("--limit", "alpha")
    assert "could not be masked" in done.stderr and not any("hosts/" in name for name in files)


def test_the_largest_files_lose_their_beginning_to_the_bound(bundle, monkeypatch):
    monkeypatch.setattr(bug_report, "MOST_BYTES", 20_000)
    monkeypatch.setattr(Host, "journal", "an old line é\n" * 5000 + "the last line\n")
    files = bundle()[1]
    assert sum(len(text.encode()) for text in files.values()) <= 20_000
    assert files["hosts/alpha/journal.txt"].endswith("é\nthe last line\n")
    assert json.loads(files["hosts/alpha/status.json"])["host"] == "alpha"


def test_every_secret_of_a_spec_is_found(tmp_path, monkeypatch):
    text = (CHECKOUT / "tests/support/everything.yaml").read_text()
    released = specs.desired(text).values()
    wanted = {reference for host in released for reference in host.secrets.values()}
    loaded = spec.load(specs.write(tmp_path, text))
    wanted |= {each.reference for each in credentials.operator_credentials(loaded)}
    monkeypatch.setattr(secret_references, "resolve", lambda reference: reference)
    assert set(map(str, secret_references.read_all(loaded)[0])) >= set(map(str, wanted))
