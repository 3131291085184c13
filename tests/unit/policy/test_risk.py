"""Tiers, reviews, undone time, token counts and masking, as pure decisions."""

import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract.risk import TIERS, Condition, Review, RiskPolicy, Rule, Tier
from fleetspec.policy import intents, review, risk, timeline, tokens
from fleetspec.render import services
from fleetspec.scheduler.gateway.masking import Mask
from tests.support import specs
from tests.support.intents import APPROVERS, JSON, intent

POLICY = RiskPolicy(
    tiers={name: Tier() for name in TIERS},
    default="high",
    rules=(
        Rule(path="/admin/*", tier="critical"),
        Rule(method="POST", path="/quotes/*", when={"amount": Condition(max=50)}, tier="medium"),
        Rule(tool="search", tier="low"),
        Rule(method="GET", tier="low"),
    ),
)


def tier(*request, **options):
    return risk.classify(POLICY, intent(*request, **options))


def mcp_call(name):
    return json.dumps({"id": 1, "method": "tools/call", "params": {"name": name}}).encode()


@st.composite
def spellings(draw, path):
    letters = (draw(st.sampled_from([c, f"%{ord(c):02x}"])) if c != "/" else c for c in path)
    slashes = st.sampled_from(["/", "//", "/./", "/x/../", "/x/%2E%2e/"])
    return "".join(draw(slashes) if c == "/" else c for c in letters)


@given(spellings("/admin/users"), spellings("/quotes/7"))
def test_every_spelling_of_a_path_is_one_call(admin, quoted):
    assert intent("GET", admin) == intent("GET", "/admin/users")
    assert (tier("GET", admin), tier("POST", quoted, b'{"amount": 5}')) == ("critical", "medium")


@pytest.mark.parametrize("path", ["/ADMIN/x", "/admin;v=1/x", "/admin%2fx", "/admin%252fx"])
def test_a_path_that_a_server_might_read_as_a_guarded_one_gets_its_tier(path):
    assert tier("GET", path) == "critical"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        *((body, "medium") for body in ('{"amount": 50}', '{"\\u0061mount":5e1}')),
        *((f'{{"amount": {n}}}', "high") for n in ("50.0000000000000001", '"5 "', "[5]")),
        *((body, "high") for body in ("{}", '[{"amount": 5}]', '{"amount": 5, "AMOUNT": 99}')),
        # No rule can vouch for these, or be ruled out.
        *((body, "critical") for body in ('{"amount": NaN}', "[" * 100_000)),
    ],
    ids=lambda value: value[:30],
)
def test_a_condition_holds_only_if_every_reading_meets_it(body, expected):
    assert tier("POST", "/quotes/1", body.encode()) == expected


@given(st.text(), st.binary() | st.text().map(str.encode), st.sampled_from(["http", "mcp"]))
def test_any_call_is_refused_or_has_a_tier_and_is_sent_as_it_was_read(target, body, kind):
    try:
        read = intent("POST", quote(target, safe="/%?&=;"), body, kind=kind)
    except ValueError:
        return
    assert intent("POST", f"{read.path}?{read.query}", body, kind=kind) == read
    assert intents.fingerprint(read)
    assert not read.unreadable or risk.classify(POLICY, read) in ("high", "critical")


def test_an_mcp_call_is_known_by_its_tool_and_a_batch_by_none():
    assert tier("POST", "", mcp_call("search"), kind="mcp") == "low"
    assert tier("POST", "", mcp_call("delete"), kind="mcp") == "high"
    assert tier("POST", "", b"[%s]" % mcp_call("search"), kind="mcp") == "critical"
    lying = [*JSON, ("Mcp-Name", "delete")]
    assert tier("POST", "", mcp_call("search"), lying, kind="mcp") == "critical"


def test_the_standard_policy():
    content = specs.document({"clerk": {"risk": "standard"}}, tenant={"approvers": APPROVERS})
    standard = services.policy(specs.clerk(content))
    tools = [intents.of_tool(name, b"{}") for name in ("read_file", "write_file", "deploy", "pay")]
    assert tuple(risk.classify(standard, tool) for tool in tools) == (
        *("low", "medium", "critical", "critical"),
    )
    assert risk.classify(standard, intents.of_tool("deployment_delete", b"{}")) == "critical"
    assert risk.classify(standard, intent("POST", "/prod/deploy")) == "critical"
    calls = [intent("GET", "/x"), intent("POST", "/deployments"), intent("DELETE", "/x")]
    assert [risk.classify(standard, call) for call in calls] == ["low", "critical", "critical"]


def test_a_review_sees_denied_paths_their_removed_parents_and_too_many_files():
    limits = Review(deny_paths=("/app/conf/**",), max_changed_files=2)
    assert review.breach(limits, {"/data": "drwx", "/data/a": "-rw", "/app": "drwx"}) is None
    assert "/app/conf/a/b" in review.breach(limits, {"/app/conf/a/b": "-rw"})
    assert "it changed /app," in review.breach(limits, {"/app": "removed"})
    assert "3 files" in review.breach(limits, dict.fromkeys(["/a", "/b", "/c"], "-rw"))


@given(st.lists(st.none() | st.integers(0, 30), max_size=30))
def test_undone_time_is_what_an_agent_does_not_remember(steps):
    """None acts, and a number restores. A checkpoint comes before each step."""
    memory, acted, saved, restores = set(), set(), [], []
    for now, step in enumerate(steps):
        saved.append(set(memory))
        if step is None:
            memory.add(now + 0.5)
            acted.add(now + 0.5)
        else:
            memory = set(saved[step % len(saved)])
            restores.append(timeline.Restore(now + 0.5, step % len(saved)))
    assert {moment for moment in acted if timeline.is_undone(moment, restores)} == acted - memory


def in_pieces(content, size):
    return [content[start : start + size] for start in range(0, len(content), size)]


@given(st.integers(1, 200))
def test_tokens_are_counted_however_a_stream_is_cut(size):
    stream = (
        b'data: {"usage": {"input_tokens": 1200, "output_tokens": 1}}\n\n'
        b'data: {"text": "\\"total_tokens\\": 9999999"}\n\n'
        b'data: {"usage":{"output_tokens":345}}\n\n'
    )
    meter, silent = tokens.Meter(400), tokens.Meter(400)
    for piece in in_pieces(stream, size):
        meter.feed(piece)
    for piece in in_pieces(b"data: {}\n\n" * 30, size):
        silent.feed(piece)
    assert (meter.used(succeeded=True).total, silent.used(succeeded=True).total) == (1545, 130)


@given(st.lists(st.sampled_from([b"topsecret", b"tops", b"t", b" "])), st.integers(1, 12))
def test_a_credential_is_masked_however_a_stream_is_cut(parts, size):
    content, mask = b"".join(parts), Mask(["Bearer topsecret"])
    passed = b"".join(map(mask.feed, in_pieces(content, size))) + mask.rest()
    assert passed.replace(b"*" * 9, b"topsecret") == content and b"topsecret" not in passed


@pytest.mark.parametrize(
    ("agent", "service", "cause"),
    [
        ({"port": 7411}, {}, "give it another `port`"),
        ({}, {"url": "https://billing.example/?key=1"}, "has a query"),
        ({}, {"headers": {"Host": {"env": "HOST"}}}, "one such as Host"),
    ],
)
def test_what_a_gateway_could_not_carry_out_is_refused(agent, service, cause):
    content = specs.document(
        {"clerk": {"risk": "standard", "services": ["billing"], **agent}},
        tenant={"approvers": APPROVERS},
        services={"billing": {"kind": "http", "url": "https://billing.example", **service}},
    )
    [(_, message)] = specs.problems(content)
    assert cause in message
