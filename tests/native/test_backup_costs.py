"""Records of cost outlive a lost host, through a real MinIO."""

# ruff: noqa: F811 (imported fixtures)

import json
import time

import pytest

from fleetspec.cli import display
from fleetspec.contract import control
from fleetspec.contract.metering import Tokens
from fleetspec.scheduler.backup import costs
from fleetspec.scheduler.state.itemization import DAY, Owner
from fleetspec.scheduler.state.meter import Subject
from tests.native.test_backup_losses import lose_storage
from tests.support.buckets import minio, section, server  # noqa: F401 (fixtures)

PRICES = {"vcpu_hour": 3600, "memory_gib_hour": 0, "storage_gib_month": 1}
ANN = Subject("sales", "clerk", "ann-id", 1, 2**30)


def on_meter(site, work, host="alpha"):
    async def run(metering):
        await metering.write()  # A scheduler's first write would end levels that have no instance.
        await work(metering.meter)
        await metering.meter.write()

    scheduler = site.schedulers[host]
    scheduler.do(run(scheduler.host.metering))


@pytest.fixture
def site(sites, minio):
    """On each of the last four days, a user was awake across midnight."""
    site = sites(backup=section(minio), prices=PRICES)
    today = time.time() // DAY * DAY
    began = today - 5 * DAY

    async def measure(meter):
        meter.keep(Subject("", "", "", 0, 0, instances=1), meter.began, "shared")

    async def plant(meter):
        meter.began = began
        await meter._commit([(f"UPDATE {t} SET began = ?", [began]) for t in ("meter", "itemized")])
        await measure(meter)
        meter.users.note_fork("fork-id", ANN.instance)
        meter.users.begin_level(Owner(*ANN[:3]), 2**30, began)
        meter.users.add_tokens(Owner("sales", "clerk", "fork-id"), "large", Tokens(input=7))
        for midnight in (today - days * DAY for days in range(1, 5)):
            meter.add("awake", ANN, midnight - 10, midnight + 15)

    on_meter(site, plant)
    on_meter(site, measure, "beta")
    site.start()
    return site


def report(site, *options):
    return json.loads(site.command("cost", "--by", "user", "--json", *options).stdout)


def ann(site, *options):
    (row,) = (user for user in report(site, *options)["users"] if user["id"] == ANN.instance)
    return row


def pieces(minio):
    return {name: content for name, content in minio.objects().items() if "/costs/" in name}


def lose_alpha(site):
    site.recover()
    site.back_up("beta")


def test_a_users_costs_outlive_a_lost_host(site):
    yesterday = ("--until", display.moment(time.time() - DAY / 2))
    before = report(site, *yesterday)
    site.back_up()
    lose_alpha(site)
    assert (ann(site)["running_cost"], ann(site)["tokens"]) == (100, 7)
    own, copy = site.call("beta", control.SPENDING, since=0).meters
    assert own.recovered is None and copy.recovered >= copy.copied
    for _ in ("declared lost", "removed from the spec"):
        after = report(site, *yesterday)
        assert (after["users"], after["gaps"]) == (before["users"], [])
        assert report(site)["gaps"] == ["the records of the lost alpha end at the last backup"]
        assert "The lost host alpha is counted until" in site.command("cost").stdout
        site.spec["hosts"].pop("alpha", None)


def test_a_finished_day_is_uploaded_once_and_new_time_awake_at_the_next_round(site, minio):
    site.back_up()
    before = pieces(minio)
    assert not any(word in repr(before) for word in ("SQLite", "sales", "alpha", "ann-id", "large"))

    site.restart("alpha")
    assert (site.back_up(), pieces(minio)) == (0, before)

    async def wake(meter):
        meter.add("awake", ANN, time.time() - 3, time.time())

    on_meter(site, wake)
    uploaded, after = site.back_up(), pieces(minio)
    (new,) = after.keys() - before.keys()
    assert (uploaded, len(after)) == (len(after[new]), len(before))
    lose_alpha(site)
    assert ann(site)["running_cost"] == pytest.approx(103, abs=0.1)


def test_recovered_records_outlive_their_new_host_too(site):
    site.back_up()
    lose_alpha(site)
    beta = site.schedulers["beta"]
    (copy,) = beta.host.storage.root.glob("meters/*.db")
    before = site.call("beta", control.USE, since=0).copies[0]
    copy.unlink()
    site.call("beta", control.RECOVER, host="beta", units=())
    site.back_up("beta")
    (after,) = site.call("beta", control.USE, since=0).copies
    assert after == before


def test_a_host_whose_storage_was_replaced_gets_its_earlier_records(site):
    site.back_up()
    lose_storage(site)
    site.back_up()
    site.call("alpha", control.RECOVER, host="alpha", units=())
    site.back_up()
    assert ann(site)["running_cost"] == 100


def test_records_follow_a_tenants_new_key(site):
    site.back_up()
    site.secrets["NEW"] = "n" * 32
    for keys in (["NEW", "SALES_KEY"], ["NEW"]):
        site.spec["tenants"]["sales"]["key"] = [{"env": name} for name in keys]
        site.prepare()
        site.back_up()
    lose_alpha(site)
    assert ann(site)["running_cost"] == 100


def test_an_outage_and_a_restart_only_delay_the_records(site, minio):
    site.back_up()
    site.recover()
    minio.kill()
    assert site.call("beta", control.BACK_UP).failure
    minio.start()
    site.restart("beta")
    site.back_up("beta")
    assert ann(site)["running_cost"] == 100


@pytest.mark.parametrize("is_gone", [False, True], ids=["cut", "gone"])
@pytest.mark.parametrize("part", [0, -1], ids=["a day", "the key"])
def test_damaged_records_are_reported_as_missing_and_stop_no_recovery(site, minio, part, is_gone):
    site.back_up()
    name = sorted(pieces(minio))[part]
    minio.client.put(name, minio.objects()[name][:-1])
    if is_gone:
        minio.client.delete(name)
    lose_alpha(site)
    assert report(site)["gaps"] == ["the records of the lost alpha are missing"]


def test_a_lost_hosts_records_leave_the_bucket_when_they_expire(site, minio, monkeypatch):
    site.back_up()
    alphas = set(pieces(minio))
    site.back_up("beta")
    assert alphas <= pieces(minio).keys()
    monkeypatch.setattr(costs, "KEPT_DAYS", -2)
    site.restart("beta")
    site.back_up("beta")
    assert pieces(minio) == {}


def test_a_sleepers_storage_is_uploaded_once_and_counted_once(site, minio):
    async def plant(meter):
        for owner in (Owner("sales", "clerk", f"{number:016x}") for number in range(2000)):
            meter.users.begin_level(owner, 2**30, meter.began + 100)
        meter.users.end_level(ANN.instance, meter.began + 2 * DAY)

    on_meter(site, plant)
    yesterday = ("--until", display.moment(time.time() - DAY / 2))
    before = report(site, *yesterday)["users"]
    site.back_up()
    sizes = {name.rpartition("/")[2]: len(content) for name, content in pieces(minio).items()}
    assert max(size for name, size in sizes.items() if "." in name) < max(sizes.values()) / 3
    lose_alpha(site)
    assert report(site, *yesterday)["users"] == before
