import pytest

from fleetspec import spec
from fleetspec.client import RefusedError
from fleetspec.contract import control
from fleetspec.rollout import reboots
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.needs("subject")]

PATIENCE = 600


@pytest.fixture
def pair(agents):
    """One that is awake, and one that fell asleep by itself."""
    awake, asleep = agents("demo/crowd/1"), agents("demo/crowd/2")
    for agent in (awake, asleep):
        agent.write(agent.name)
    asleep.sleep()
    return awake, asleep


def assert_all_is_as_before(host, awake, asleep):
    eventually(lambda: awake.info.state == "awake", 240)  # with no request
    assert (asleep.info.state, awake.info.notice) == ("asleep", None)
    # A cold start would read the facts back, but would not have been asked to quiesce.
    assert "quiesce" in awake.ask()["hooks"]
    assert (awake.facts(), asleep.facts()) == ([awake.name], [asleep.name])
    eventually(lambda: host.leftovers() == set())


def test_a_reboot_says_its_cost_first_and_loses_no_memory(lab, host, agents, pair):
    awake, asleep = pair
    boot = reboots.read_boot(host.client._connection)
    host.sh("touch /boot/vmlinuz-99.1")
    asked = lab.run("host", "reboot", host.name, check=False)
    host.sh("rm /boot/vmlinuz-99.1")
    with_memory = sum(i.state in ("awake", "asleep") for i in host.call(control.INSTANCES))
    assert (asked.returncode, awake.info.state) == (2, "awake")
    assert f"from {boot.kernel} to 99.1" in asked.stdout
    assert f"to a new kernel: {with_memory}\n" in asked.stdout

    stuck = agents("demo/crowd/3")
    stuck.write("kept")
    host.sh(f"mkdir -p {stuck.directory}/snapshots; chattr +i {stuck.directory}/snapshots")
    refused = lab.run("host", "reboot", host.name, "--yes", check=False)
    host.sh(f"chattr -i {stuck.directory}/snapshots")
    assert refused.returncode == 1
    assert "not rebooted" in refused.stderr
    assert f"\n  {stuck.name}: " in refused.stderr
    assert stuck.facts() == ["kept"]
    eventually(lambda: awake.info.state == "awake", 120)

    assert host.call(control.CLOSE) == {}
    with pytest.raises(RefusedError, match="this host is going down"):
        asleep.facts()
    said = lab.run("host", "reboot", host.name, "--yes", "--wait", PATIENCE).stdout
    host.disconnect()
    assert "so none loses its memory" in said
    assert reboots.read_boot(host.client._connection).id != boot.id
    assert_all_is_as_before(host, awake, asleep)


def test_a_groups_reboot_that_was_killed_goes_on_without_a_second_boot(lab, host, pair):
    group = spec.load(lab.directory).hosts[host.name].group
    command = ("host", "reboot", "--group", group, "--yes")
    boot = reboots.read_boot(host.client._connection)
    assert f"{host.name}: " in lab.run(*command, "--patch", "--dry-run").stdout
    with lab.start(*command) as first:
        has_booted = any("back, on the kernel" in line for line in first.stdout)
        first.kill()
        assert has_booted, first.stderr.read()
    host.disconnect()
    rebooted = reboots.read_boot(host.client._connection)
    assert rebooted.mark.boot == boot.id != rebooted.id

    said = lab.run(*command).stdout
    assert f"rebooted earlier: {host.name}\n" in said and "Rebooted 0 of 1 host" in said
    after = reboots.read_boot(host.client._connection)
    assert (after.id, after.mark) == (rebooted.id, None)
    assert_all_is_as_before(host, *pair)


def test_an_ordinary_shutdown_puts_agents_to_sleep(lab, host, pair):
    boot = reboots.read_boot(host.client._connection)
    reboots.begin(host.client._connection)
    host.disconnect()
    reboots.await_return(spec.load(lab.directory).hosts[host.name], boot, PATIENCE)
    assert_all_is_as_before(host, *pair)
