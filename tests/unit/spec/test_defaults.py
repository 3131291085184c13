"""What a spec that says nothing gets, and how plans and reviews name each loss."""

import http.server
import os
import runpy
import threading
import urllib.request

import msgspec
import pytest

from fleetspec import spec
from fleetspec.contract.host import Retention, SnapshotPolicy
from fleetspec.placement.placer import place
from fleetspec.render.desired import HostState
from fleetspec.review.changes import compare
from fleetspec.review.comparison import Revision, review
from fleetspec.spec.starter import NOTES_AGENT
from tests.support.command import CHECKOUT
from tests.support.specs import ARTIFACTS, clerk, desired, document, host, image_names, load

DEFAULT = SnapshotPolicy(every=86400, keep=Retention(daily=7, weekly=4), implicit=True)


def reviewed(old, new, *, new_image=False):
    before, after = load(old), load(new)
    images = image_names(after) | ({"web": "image-next"} if new_image else {})
    return review(
        Revision(before, None, ARTIFACTS, image_names(before)),
        Revision(after, None, ARTIFACTS, images),
    )


def findings(old, new):
    return [(finding.flag, finding.detail) for finding in reviewed(old, new).findings]


def test_an_agent_keeps_its_files_and_gets_daily_checkpoints():
    agent = desired(document())["alpha"].agents["sales/clerk"]
    assert (agent.persist, agent.snapshots) == (None, DEFAULT)
    assert clerk(document({"clerk": {"snapshots": "none"}})).snapshots == SnapshotPolicy()
    assert not clerk(document({"clerk": {"snapshots": "daily"}})).snapshots.implicit


@pytest.mark.parametrize("name", ["daily", "none"])
def test_a_fleets_own_policy_applies_only_where_it_is_named(name):
    own = {name: {"every": "5m"}}
    assert clerk(document(snapshot_policies=own)).snapshots == DEFAULT
    named = clerk(document({"clerk": {"snapshots": name}}, snapshot_policies=own))
    assert named.snapshots == SnapshotPolicy(every=300)


def test_the_plan_shows_the_new_defaults_and_restarts_nothing():
    fleet, after = load(document()), desired(document())
    released = {"persist": ("/data", "/home", "/root"), "snapshots": SnapshotPolicy()}
    agent = msgspec.structs.replace(after["alpha"].agents["sales/clerk"], **released)
    before = {"alpha": HostState(after["alpha"].config, {"sales/clerk": agent})}
    assert list(map(str, compare(before, after, place(fleet), fleet))) == [
        "updated sales/clerk: persist: /data /home /root -> all files, "
        "snapshots: none -> every 24h; keeping 7 daily and 4 weekly (the default)"
    ]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({}, "new image"),
        ({"persist": ["/data", "/srv"]}, "new image (deletes all of its files outside /data /srv)"),
        ({"persist": []}, "new image (deletes all of its files)"),
    ],
)
def test_a_new_image_says_what_it_deletes(keys, reason):
    content = document({"clerk": keys})
    [change] = reviewed(content, content, new_image=True).changes
    assert (change.kind, change.reasons) == ("restarted", (reason,))


def users(expire_after=None, **keys):
    return {"per_user": {"max": 5, "expire_after": expire_after}, **keys}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ({}, {"persist": ["/data"]}, "delete all of its files outside /data"),
        ({"persist": ["/a", "/b"]}, {"persist": ["/a"]}, "delete its files in /b"),
        ({"persist": ["/a/b"]}, {"persist": ["/a"]}, None),
        ({"persist": ["/a"]}, {}, None),
        ({"snapshots": "none"}, {"snapshots": "daily"}, "down to 7 daily and 4 weekly"),
        ({}, {"snapshots": "daily"}, "down to 7 daily and 4 weekly"),
        ({}, {"snapshots": "none"}, "no more scheduled checkpoints"),
        (users(), users("6m"), "idle for 6m are erased"),
        (users("30d"), users("3d"), "idle for 72h are erased"),
        (users("3d"), users("30d"), None),
        (users("3d"), users(), None),
    ],
)
def test_a_review_names_what_would_be_lost(old, new, words):
    found = findings(document({"clerk": old}), document({"clerk": new}))
    expected = [("retention_shortened", True)] if words else []
    assert [(flag, words in detail) for flag, detail in found] == expected


@pytest.mark.parametrize(
    ("old", "new", "refused"),
    [
        (users(protect=True), users("6m", protect=True), True),
        (users("30d", protect=True), users("3d"), True),
        (users("3d", protect=True), users("30d", protect=True), False),
        (users("3d", protect=True), users(protect=True), False),
    ],
)
def test_protect_refuses_an_earlier_expiry(old, new, refused):
    assert reviewed(document({"clerk": old}), document({"clerk": new})).failed == refused


def with_store(**keys):
    group = dict.fromkeys(("vector_index", "prompts", "tools", "models"), "none")
    group["memory"] = {"type": "postgres", "url": {"env": "PG"}, **keys}
    return document({"clerk": {"consistency_group": "g"}}, consistency_groups={"g": group})


def test_a_store_that_becomes_shared_is_flagged():
    own, shared = with_store(), with_store(schema="memory", shared=True)
    assert [flag for flag, _ in findings(own, shared)] == ["store_shared"]
    assert findings(shared, shared) == findings(shared, own) == []


def test_a_new_or_shared_chroma_store_is_flagged():
    own = with_store(type="chroma", url={"env": "CHROMA"})
    first, second = (
        with_store(type="chroma", url={"env": "CHROMA"}, database=name, shared=True)
        for name in ("first", "second")
    )
    assert "egress_widened" in dict(findings(with_store(), own))
    for change in ((own, first), (first, second)):
        assert [flag for flag, _ in findings(*change)] == ["store_shared"]


def with_client(agents, **declared):
    client = {"tokens": {"env": "WEB"}} | ({"agents": agents} if agents else {})
    clients = {"clients": {"web": client}}
    return document(declared or {"a": {}, "b": {}}, tenant=clients, ingress={})


@pytest.mark.parametrize(
    ("old", "new", "detail"),
    [
        (with_client(["a"]), with_client(["a", "b"]), "may now call b"),
        (with_client(["a"]), with_client(None), "may now call every agent of sales"),
        (document({"a": {}, "b": {}}), with_client(["a"]), "may now call a"),
        (with_client(None), with_client(["a"]), None),
        (with_client(["a"]), with_client(["c"], b={}, c={"renamed_from": "a"}), None),
    ],
)
def test_a_wider_client_is_flagged(old, new, detail):
    assert findings(old, new) == ([("client_widened", detail)] if detail else [])


@pytest.mark.parametrize(
    ("rule", "is_wide"),
    [("a.example:443", False), ("*.a.example:443", True), ("192.0.2.0/24:22", True)],
)
def test_only_a_host_with_wide_egress_is_told_the_fleets_addresses(rule, is_wide):
    hosts = {"a": host("a"), "b": host("b", peer_address="10.0.0.2")}
    rendered = desired(document({"clerk": {"egress": [rule]}}, hosts))
    told = {bool(each.agents): each.config.fleet_addresses for each in rendered.values()}
    assert told == {False: (), True: ("10.0.0.2", "a.example", "b.example") if is_wide else ()}


def test_a_missing_rent_is_unknown():
    prices = load(document(prices={"vcpu_hour": 0})).prices
    assert (prices.vcpu_hour, prices.memory_gib_hour, prices.storage_gib_month) == (0, None, None)


def test_the_inventories_keep_files_and_share_no_running_process():
    for name in ("one-host", "many-tenants"):
        fleet = spec.load(CHECKOUT / "inventories" / name)
        for agent in fleet.agents():
            assert agent.persist is None
            assert fleet.images[agent.image].start == "fresh" or agent.hooks.after_restore
    [key] = spec.load(CHECKOUT / "inventories" / "one-host").tenants["home"].keys
    assert key.kind == "file"


def test_the_starter_agent_syncs_a_note_before_it_replies(tmp_path, monkeypatch):
    notebook, synced = tmp_path / "notes.txt", []
    handler = runpy.run_path(str(NOTES_AGENT))["Notebook"]
    handler.do_POST.__globals__["NOTEBOOK"] = notebook

    def fsync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, notebook.read_bytes(), handler.served))

    monkeypatch.setattr(os, "fsync", fsync)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request).start()
        urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}", b"milk", 30).close()
    assert synced == [(path.stat().st_ino, b"milk\n", 0) for path in (notebook, tmp_path)]
