"""`validate` agrees with whatever will use a value."""

from datetime import UTC, datetime

import pytest

from fleetspec import spec
from fleetspec.policy import cron
from fleetspec.spec.model.groups import LAYERS
from tests.support import oci
from tests.support.specs import TEXT, clerk, document, problems, run, with_agent, write


@pytest.mark.parametrize(
    ("line", "due"),
    [
        ("0 6 * * MON-FRI", (2024, 3, 1, 6)),
        ("0 0 1 jan *", (2024, 1, 1)),
        ("0 0 L * *", (2024, 2, 29)),
        ("@daily", (2024, 3, 3)),
        ("@monthly", (2024, 3, 1)),
    ],
)
def test_a_schedule_comes_due_on_a_host(line, due):
    lines = clerk(document({"clerk": {"wake": [line]}})).wake
    sunday = datetime(2024, 3, 3, 12, tzinfo=UTC).timestamp()
    assert cron.last_due(lines, sunday) == datetime(*due, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("line", "said"), [("@reboot", "five"), ("* * * * * *", "five"), ("0 0 * * FRY", "weekday")]
)
def test_a_schedule_that_hosts_cannot_follow_is_refused(line, said):
    [(_, message)] = problems(document({"clerk": {"wake": [line]}}))
    assert said in message


def test_env_names_may_hold_dots_and_hyphens():
    env = {"discovery.type": "single-node", "log-level": "2"}
    assert clerk(document({"clerk": {"env": env}})).env == env


@pytest.mark.parametrize(
    ("rule", "readings"),
    [
        ("192.0.2.91/29:22", ("192.0.2.88/29:22", "192.0.2.91:22")),
        ("[2001:db8::1/64]:22", ("[2001:db8::/64]:22", "[2001:db8::1]:22")),
    ],
)
def test_a_network_with_host_bits_gets_both_readings(rule, readings):
    [(_, message)] = problems(document({"clerk": {"egress": [rule]}}))
    assert all(part in message for part in ("host bits", *readings))
    assert clerk(document({"clerk": {"egress": readings}}))


def test_two_merge_keys_are_a_repeated_key_except_in_a_baseline(tmp_path):
    text = with_agent("<<: {memory: 256MiB}", "<<: {memory: 2GiB}")
    [(line, message)] = problems(text)
    assert (line, "`<<` is given twice" in message) == (16, True)
    [agent] = spec.load(write(tmp_path, text), as_baseline=True).agents()
    assert agent.memory == 256 << 20


@pytest.mark.parametrize(
    "saved", [b"\xef\xbb\xbfword\r\n", b"word\r", "word\r\n".encode("utf-16")], ids=repr
)
def test_a_password_is_text_and_a_key_keeps_its_bytes(tmp_path, saved):
    image = "{oci: 127.0.0.1:1/a:1, registry: {username: u, password: {file: pw}}}"
    text = TEXT.replace("{debian: {packages: [busybox]}, command: [busybox, httpd]}", image)
    write(tmp_path, text.replace("{env: SALES_KEY}", "{file: key}"))
    key = saved * 8 + b"\r"
    fleet = spec.load(write(write(tmp_path, saved, "pw"), key, "key"))
    assert spec.secrets.resolve(fleet.images["web"].oci.login[1]) == b"word"
    assert spec.secrets.resolve(fleet.tenants["sales"].keys[0]) == key


def test_a_stores_url_is_text(monkeypatch):
    monkeypatch.setenv("URL", "\ufeffredis://cache.example\r")
    group = dict.fromkeys(LAYERS, "none") | {"memory": {"type": "redis", "url": {"env": "URL"}}}
    agent = clerk(document({"clerk": {"consistency_group": "g"}}, consistency_groups={"g": group}))
    assert spec.secrets.resolve(agent.group_secrets["memory.url"]) == b"redis://cache.example"


def test_a_registry_accepts_a_password_that_notepad_saved(tmp_path):
    write(tmp_path, f"{oci.PASSWORD}\r\n".encode("utf-8-sig"), "pw")
    login = {"username": oci.USER, "password": {"file": "pw"}}
    with oci.registry() as registry:
        reference = registry.push("app:1", oci.archive_of(oci.tar_of(oci.entry("a"))))
        write(tmp_path, document(images={"web": {"oci": reference, "registry": login}}))
        locked = run("lock", "-f", tmp_path)
    assert locked.returncode == 0, locked.stderr
