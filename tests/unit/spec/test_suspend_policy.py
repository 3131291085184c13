import msgspec
import pytest

from fleetspec.contract.host import AgentConfig
from tests.support import specs


def with_policy(**keys):
    policies = {"nap": {"idle_after": "1m", **keys}}
    return specs.document({"clerk": {"suspend": "nap"}}, suspend_policies=policies)


def agent_file(**keys):
    return specs.desired(with_policy(**keys))["alpha"].files["agents/sales/clerk/agent.json"]


@pytest.mark.parametrize(("written", "seconds"), [("30s", 30), ("3m", 180), ("never", None)])
def test_unresponsive_after_reaches_the_host(written, seconds):
    config = msgspec.json.decode(agent_file(unresponsive_after=written).content, type=AgentConfig)
    assert config.suspend.unresponsive_after == seconds


def test_a_spec_without_unresponsive_after_keeps_its_keys_and_their_order():
    fields = msgspec.json.decode(agent_file().content)
    optional = ("canary", "fixed_port", "on_demand", "self_service", "public_ports", "write_log")
    assert (*fields, *optional) == AgentConfig.__struct_fields__
    assert list(fields["suspend"]) == ["idle_after", "waiting_after", "wake_timeout", "verify_disk"]


def test_a_short_unresponsive_after_is_refused():
    [(_, message)] = specs.problems(with_policy(unresponsive_after="29s"))
    assert "at least 30s" in message
