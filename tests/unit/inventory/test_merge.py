"""`import`, from Terraform's JSON. tests/native/test_operator_tools.py runs the real tools."""

import json

import pytest

from fleetspec.spec.access import load_hosts
from tests.support.specs import run, write

WRITTEN = """\
# Our fleet.
---
version: 1
name: shop   # do not rename
x-size: &size {vcpus: 4, memory: 8GiB, disk: 100GiB}
x-ssh: &ssh {user: ops}
x-odd: [0755, 1.10, True, no, ~, '07']

hosts:
    # The old one.
    old:
        address: 192.0.2.1
        capacity: *size
        ssh: *ssh
    twin: {address: 192.0.2.2, ssh: *ssh}
"""


@pytest.fixture
def imported(tmp_path):
    (fleet := tmp_path / "fleet").mkdir()

    def imported(value, name="hosts"):
        write(tmp_path, {name: {"value": value}, "other": {"value": 1}}, "outputs.json")
        return run("import", "--terraform", tmp_path / "outputs.json", "-f", fleet)

    imported.fleet = fleet
    return imported


@pytest.mark.parametrize(
    "value",
    [
        {"KVM_1": "192.0.2.7"},
        {"kvm_1": {"public_ip": "192.0.2.7"}},
        [{"name": "kvm_1", "ipv4_address": "192.0.2.7", "ssh": {"port": 22, "user": None}}],
    ],
)
def test_each_shape_of_output_gives_the_host(imported, value):
    assert "kvm_1: added" in imported(value).stdout
    assert load_hosts(imported.fleet)["kvm_1"].address == "192.0.2.7"


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda t: t.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda t: t.encode("utf-16"),
    ],
)
def test_what_was_written_stays_byte_for_byte(imported, saved):
    write(imported.fleet, saved(WRITTEN))
    imported({"new": {"address": "2001:db8::1", "labels": {"a": "null", "b": "${var.x}: #"}}})
    assert (imported.fleet / "fleet.yaml").read_bytes().startswith(saved(WRITTEN))
    new = load_hosts(imported.fleet)["new"]
    assert (new.address, new.labels) == ("2001:db8::1", {"a": "null", "b": "${var.x}: #"})


def test_a_value_under_a_shared_anchor_changes_for_one_host(imported):
    write(imported.fleet, WRITTEN)
    imported({"old": {"address": "192.0.2.1", "ssh": {"port": 2222}}})
    hosts = load_hosts(imported.fleet)
    assert [(h.ssh.user, h.ssh.port) for h in hosts.values()] == [("ops", 2222), ("ops", None)]


def test_a_second_run_follows_the_source_and_keeps_edits(imported):
    def listed(*numbers):
        hosts = zip("abcd", numbers, strict=False)
        return {name: {"address": f"192.0.2.{n}", "group": "web"} for name, n in hosts}

    imported(listed(1, 2, 3, 4))
    file = imported.fleet / "hosts.yaml"
    first = file.read_text()
    assert "The spec is unchanged" in imported(listed(1, 2, 3, 4)).stdout
    edited = first.replace("192.0.2.2", "192.0.2.99  # through the VPN")
    file.write_text(edited.replace("  c:\n    address: 192.0.2.3\n    group: web\n", ""))
    said = imported(listed(11, 12, 13)).stdout
    addresses = {name: host.address for name, host in load_hosts(imported.fleet).items()}
    assert addresses == {"a": "192.0.2.11", "b": "192.0.2.99", "d": "192.0.2.4"}
    assert "# through the VPN" in file.read_text()
    for line in ("b: address stays 192.0.2.99", "c: stays out", "d: kept, but no longer listed"):
        assert line in said


def test_each_entry_that_is_left_out_is_named_by_line(imported):
    done = imported({"good": "192.0.2.1", "Good": "192.0.2.2", "bad": "a b", "none": {"id": 1}})
    assert list(load_hosts(imported.fleet)) == ["good"]
    lines = [line.partition("outputs.json:")[2].split()[:2] for line in done.stderr.splitlines()]
    assert lines == [["5:", "Good"], ["6:", "bad"], ["7:", "none"]]


@pytest.mark.parametrize(
    ("value", "name", "said"),
    [({}, "hosts", "has no host"), ([None], "hosts", "has no host"), ([], "host", "`host`?")],
)
def test_an_output_without_a_usable_host_changes_nothing(imported, value, name, said):
    done = imported(value, name)
    assert done.returncode == 2 and "outputs.json:1: " in done.stderr and said in done.stderr
    assert list(imported.fleet.iterdir()) == []


def test_a_file_that_would_be_damaged_is_left_alone(imported):
    write(imported.fleet, content := f"# café\n{WRITTEN}".encode("cp1252"))
    assert "save it as UTF-8" in imported({"new": "192.0.2.7"}).stderr
    assert [file.read_bytes() for file in imported.fleet.iterdir()] == [content]


def test_a_later_record_is_not_misread(imported):
    write(imported.fleet, json.dumps({"format": 2, "sources": {}}), ".fleetspec-imports.json")
    assert imported({"new": "192.0.2.7"}).returncode == 2
