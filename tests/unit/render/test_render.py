"""What each host gets, and how `render` writes it."""

import json
import os

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetspec.contract import layout
from fleetspec.contract.host import AgentConfig, HostConfig, JailerConfig, Limits
from fleetspec.render.desired import PROBE_BOOT
from fleetspec.render.shares import divide_budget
from fleetspec.render.templates import Templates
from fleetspec.spec.model.tenants import Budget
from tests.support.command import CHECKOUT, fleetspec
from tests.support.specs import desired, document, run, shared, tree, write

EVERYTHING = CHECKOUT / "tests" / "support" / "everything.yaml"


def test_a_release_holds_what_the_scheduler_reads():
    agents = {"clerk": {"count": 2, "memory": "512MiB", "secrets": {"TOKEN": {"env": "T"}}}}
    alpha = desired(document(agents, alerts={"webhook": {"env": "HOOK"}}))["alpha"]

    def decoded(path, kind):
        return msgspec.json.decode(alpha.files[path].content, type=kind)

    assert decoded("host.json", HostConfig) == alpha.config
    agent = decoded("agents/sales/clerk/agent.json", AgentConfig)
    assert (agent.keys, agent.secrets, agent.boot.image) == (("1", "2"), ("TOKEN",), "image-web")
    assert decoded("agents/sales/clerk/vm.json", dict)["machine-config"]["mem_size_mib"] == 512
    assert b" clocksource=kvm-clock " in alpha.files["agents/sales/clerk/vm.json"].content
    assert decoded("probe/jailer.json", JailerConfig).parent_cgroup == layout.VMS_CGROUP
    assert {f"systemd/{unit}" for unit in layout.UNITS} <= alpha.files.keys()
    assert alpha.files[layout.LAUNCHER].mode == 0o755
    assert alpha.config.runtime.encode() in alpha.files[layout.LAUNCHER].content
    assert {path: str(reference) for path, reference in alpha.secrets.items()} == {
        "secrets/alerts/webhook": "env HOOK",
        "secrets/tenants/sales/agents/clerk/TOKEN": "env T",
        "secrets/tenants/sales/keys/0": "env SALES_KEY",
    }


@pytest.mark.parametrize(
    ("version", "clock"),
    [
        ("1.12.1", "tsc tsc=reliable"),
        ("1.14.3", "tsc tsc=reliable"),
        ("1.14.4", "kvm-clock"),
        ("1.15.0", "tsc tsc=reliable"),
        ("1.15.1", "kvm-clock"),
        ("1.16.2", "kvm-clock"),
    ],
)
def test_a_guest_gets_a_clock_that_stands_still_in_its_sleep_and_no_amx(version, clock):
    files = Templates(version).vm_files(PROBE_BOOT, (), Limits())
    machine = msgspec.json.decode(files[layout.VM_FILE])
    assert f" clocksource={clock} clearcpuid=amx_tile " in machine["boot-source"]["boot_args"]


def test_a_host_gets_nothing_of_a_tenant_that_it_does_not_serve():
    spare = desired(document(hosts=["alpha", "spare"]))["spare"]
    assert (spare.secrets, spare.agents) == ({}, {})
    assert "image-web" not in spare.artifacts


def test_only_the_schedulers_own_inputs_change_its_runtime():
    def runtime(*agents, **sections):
        return desired(document(*agents, **sections))["alpha"].config.runtime

    assert runtime() == runtime({"other": {}}, firecracker={"version": "1.17.0"})
    assert runtime() != runtime(storage={"path": "/srv/agents"})


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.text(st.sampled_from("{}%$\"'\\`;#\n\t <&\u00e9\U0001f600a")))
def test_users_text_stays_text(value):
    files = desired(document({"clerk": {"env": {"A": value}}}))["alpha"].files
    agent = json.loads(files["agents/sales/clerk/agent.json"].content)
    assert agent["boot"]["env"] == {"A": value}


@settings(derandomize=True, max_examples=60)
@given(st.integers(0, 10**12), st.dictionaries(st.text("pq"), st.integers(1, 999), min_size=1))
def test_a_budget_is_divided_fairly_and_exactly(limit, weights):
    shares = divide_budget(Budget(awake=limit), weights)
    assert sum(share["awake"] for share in shares.values()) == limit
    for name, weight in weights.items():
        assert abs(shares[name]["awake"] - limit * weight / sum(weights.values())) < 1.001


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("guide:4", "guide:5"),
        ("port: 443", "port: 444"),
        ("every: 1h}", "every: 2h}"),
        ("state: draining", "state: lost"),
        ("awake: 7", "awake: 9"),
        ("KIOSK", "BOOTH"),
        ("DESK", "DOOR"),
        ("llm.example", "other.example"),
        ("max: 20", "max: 21"),
        ("dimensions: 64", "dimensions: 65"),
        ("expire_after: 30d", "expire_after: 31d"),
        ("24:22", "24:23"),
        ("8-18", "9-18"),
    ],
)
def test_a_change_to_any_key_shows_in_what_hosts_get(old, new):
    text = EVERYTHING.read_text()
    before, after = desired(text), desired(text.replace(old, new))
    assert before != after


def test_rendering_is_byte_identical_in_any_process_and_place(tmp_path):
    for seed in "12":
        fleet = write(tmp_path / f"fleet{seed}", EVERYTHING.read_text())
        fleetspec("render", "--out", tmp_path / seed, cwd=fleet, env={"PYTHONHASHSEED": seed})
    assert tree(tmp_path / "1") == tree(tmp_path / "2")
    assert sorted(os.listdir(tmp_path / "1")) == ["old", "one", "two"]


def test_the_reference_fleet_renders_with_no_secret(tmp_path):
    assert run("render", "-f", shared("acme"), "--out", tmp_path).returncode == 0
    assert (tmp_path / "kvm-00/agents/internal/notes/vm.json").is_file()


@pytest.fixture
def render(tmp_path):
    def to(out, content):
        return run("render", "-f", write(tmp_path / "fleet", content), "--out", tmp_path / out)

    return to


def test_a_second_render_leaves_no_stale_file_and_keeps_other_peoples(tmp_path, render):
    render("out", document({"clerk": {}, "gone": {}}, ["alpha", "beta", "gamma"]))
    mine = {"README": b"1", "alpha/agents/note": b"2", "gamma/note": b"3"}
    for name, content in mine.items():
        write(tmp_path / "out", content, name)
    write(tmp_path / "out", "edited", "alpha/host.json")
    for out in ("out", "fresh"):
        assert render(out, document({"clerk": {"port": 81}})).returncode == 0
    assert tree(tmp_path / "out") == tree(tmp_path / "fresh") | mine
    assert not (tmp_path / "out/beta").exists()


@pytest.mark.parametrize("name", ["alpha", "alpha/host.json", "alpha/agents", "alpha/.rendered"])
def test_a_file_in_the_way_stops_the_render_before_it_writes(tmp_path, render, name):
    write(tmp_path / "out", "mine", name)
    result = render("out", document())
    assert (result.returncode, f"{name}: render did not make this" in result.stderr) == (2, True)
    assert tree(tmp_path / "out") == {name: b"mine"}


def test_neither_a_link_nor_an_edited_record_leads_out_of_the_directory(tmp_path, render):
    write(tmp_path / "precious", "mine", "jailer.json")
    render("out", document())
    with (tmp_path / "out/alpha/.rendered").open("a") as record:
        record.write(f"../../precious/jailer.json\n{tmp_path}/precious/jailer.json\n")
    assert render("out", document()).returncode == 0
    (tmp_path / "out/alpha/probe").rename(tmp_path / "aside")
    (tmp_path / "out/alpha/probe").symlink_to(tmp_path / "precious")
    assert render("out", document()).returncode == 2
    assert tree(tmp_path / "precious") == {"jailer.json": b"mine"}


def test_prices_show_in_a_diff_and_change_no_host(tmp_path):
    text = EVERYTHING.read_text()
    dearer = text.replace("0.03", "0.04")
    assert desired(text) == desired(dearer)
    for name, content in (("old", text), ("new", dearer)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "fleet.yaml").write_text(content)
    assert "prices" in fleetspec("diff", "-f", "new", "--against", "old", cwd=tmp_path).stdout


def test_the_ingress_keeps_idle_connections_longer_than_a_balancer_unless_told():
    def keep_alive(**keys):
        return desired(document(ingress=keys))["alpha"].config.ingress.keep_alive

    assert keep_alive() > 600
    assert keep_alive(keep_alive="20m") == 1200
