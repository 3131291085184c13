import pytest

from fleetspec.policy.warm import why_a_callback_is_needed
from tests.support import specs

CLERK = "sales/clerk"


@pytest.mark.parametrize(
    ("agent", "harm"),
    [
        ({}, None),
        ({"count": 1}, None),
        ({"count": 2}, "random generators"),
        ({"per_user": {"max": 5}}, "random generators"),
        ({"secrets": {"TOKEN": {"env": "TOKEN"}}}, "`secrets` would never reach it"),
        ({"count": 2, "hooks": {"after_restore": ["true"]}}, None),
    ],
)
def test_which_warm_agents_need_after_restore(agent, harm):
    document = specs.document({"clerk": agent})
    assert why_a_callback_is_needed(specs.desired(document)["alpha"].agents[CLERK]) is None
    document["images"]["web"]["start"] = "warm"
    objection = why_a_callback_is_needed(specs.desired(document)["alpha"].agents[CLERK])
    assert objection is None if harm is None else harm in objection
