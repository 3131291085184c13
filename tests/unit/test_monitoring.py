"""The alert rules, the metrics that they and the manual name, and the journal's fields."""

import logging
import socket
import struct

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from fleetspec.contract import transit
from fleetspec.contract.control import Health, HostStatus, TenantStatus, Usage
from fleetspec.contract.host import Budget
from fleetspec.scheduler.control import exporter
from fleetspec.scheduler.system import logs, metrics
from tests.support.prometheus import ROOT, RULES, exported, names_in, promtool, rules


class Status:
    def collect(self):
        tenant = TenantStatus(name="demo", usage=Usage(instances=3), budget=Budget(instances=5))
        status = HostStatus(
            host="one",
            health=Health(version="1", digest="d", runtime="r"),
            firecracker_version="1.17.0",
            instances={"asleep": 3},
            free_bytes=7,
            warnings=(),
            problems=("demo/notes/ann: damaged",),
            tenants=(tenant,),
            backup=transit.BackupStatus(every=900, behind=None),
        )
        return exporter.gauges(status, 9, 1)


def test_every_alert_fires_when_it_should():
    cases = ROOT / "tests/unit/alerts.test.yml"
    promtool("check", "rules", RULES)
    promtool("test", "rules", cases)
    assert all(f'"{rule["alert"]}"' in cases.read_text() for rule in rules())


def test_the_rules_and_the_manual_name_what_is_exported():
    registry = CollectorRegistry()
    registry.register(Status())
    ProcessCollector(registry=registry)
    page = (generate_latest(metrics.REGISTRY) + generate_latest(registry)).decode()
    promtool("check", "metrics", input=page)
    assert names_in(RULES.read_text()) <= exported(page)
    documented = names_in((ROOT / "docs/operations.md").read_text())
    ours = {n for n in exported(page) if n.startswith("fleetspec") and not n.endswith("_bucket")}
    assert ours <= documented <= exported(page)
    assert 'fleetspec_tenant_budget_instances{tenant="demo"} 5.0' in page
    assert "fleetspec_tenant_budget_memory_bytes{" not in page
    assert "fleetspec_problems 1.0" in page and "/ann" not in page


def test_a_key_cannot_forge_a_field_or_a_line(tmp_path, capfd):
    name, logger = "demo/notes/a\nFLEETSPEC_TENANT=other", logging.Logger("test")
    logger.addHandler(logs.JournalHandler(str(tmp_path / "journal")))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind(str(tmp_path / "journal"))
        logger.warning("wake %s", name, extra=logs.fields(instance=name, agent=""))
        datagram, entry = journal.recv(2**16), {}
    while datagram:
        field, _, rest = datagram.partition(b"\n")
        (size,) = struct.unpack_from("<Q", rest)
        entry[field.decode()], datagram = rest[8 : 8 + size].decode(), rest[9 + size :]
    line = "wake demo/notes/a FLEETSPEC_TENANT=other"
    assert entry == {
        "MESSAGE": line,
        "PRIORITY": "4",
        "SYSLOG_IDENTIFIER": "fleetspec",
        "FLEETSPEC_INSTANCE": name,
    }
    logger.warning("wake %s", name)
    assert capfd.readouterr().err == f"<4>{line}\n"
