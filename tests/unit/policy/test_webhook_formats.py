"""Each webhook format keeps to its receiver's limits, and shows users' text as text."""

import json
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fleetspec.policy.webhooks import Message, body
from tests.support.specs import desired, document, problems

MARKUP = "@everyone <!channel> <@1> <at>Ann</at> [a](b) ```` {{DATE(2030-01-01T00:00:00Z)}}\n# x"


def sent(kind, text):
    return body(kind, Message(text, "shop/alpha", {"detail": text}), "key")


def teams_text(card):
    (attachment,) = card["attachments"]
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    (block,) = attachment["content"]["body"]
    assert (card["type"], block["type"]) == ("message", "RichTextBlock")
    return block["inlines"][0]["text"]


def test_slack_gets_no_mention_or_markup_and_programs_get_the_text_unchanged():
    slack = sent("slack", MARKUP)
    assert not re.search(r"[<>]|@\w", slack["text"])
    assert (slack["mrkdwn"], slack["detail"]) == (False, MARKUP)


def test_teams_gets_a_text_run_with_no_mention_or_date():
    text = teams_text(sent("teams", MARKUP))
    assert "{{" not in text and "<at>" not in text
    assert text.replace("\u200b", "") == MARKUP.replace("\n", " ")


def test_discord_gets_one_code_block_and_may_mention_nobody():
    discord = sent("discord", MARKUP)
    opening, text, closing = discord["content"].split("\n")
    assert opening == closing == "```" and "``" not in text
    assert discord["allowed_mentions"] == {"parse": []}


def test_pagerduty_merges_only_equal_messages():
    first, again, other = (sent("pagerduty", text)["dedup_key"] for text in "aab")
    assert first == again != other and len(first) <= 255


@given(st.text(min_size=1, max_size=4))
@example("`")
@example("&")
@example("\U0001f600")
def test_a_long_text_fits_and_keeps_both_ends(piece):
    text = f"start {piece * 6000} end"
    slack, teams, discord, pager = (
        sent(kind, text) for kind in ("slack", "teams", "discord", "pagerduty")
    )
    assert len(json.dumps(teams)) < 28_000 and len(json.dumps(pager)) < 512_000
    for shown, limit in (
        (slack["text"], 40_000),
        (teams_text(teams), 28_000),
        (discord["content"], 2000),
        (pager["payload"]["summary"], 1024),
    ):
        assert len(shown.encode()) <= limit
        assert re.fullmatch("start .* end", shown.strip("`\n"))


@pytest.mark.parametrize("keys", [{"format": "pagerduty"}, {"routing_key": {"env": "KEY"}}])
def test_pagerduty_and_its_key_go_together(keys):
    ((_, message),) = problems(document(alerts={"webhook": {"env": "HOOK"}, **keys}))
    assert "routing_key" in message


def test_no_agent_may_hold_a_routing_key():
    alerts = {"webhook": {"env": "HOOK"}, "format": "pagerduty", "routing_key": {"env": "KEY"}}
    assert desired(document(alerts=alerts))["alpha"].config.alert_format == "pagerduty"
    ((_, message),) = problems(
        document({"clerk": {"secrets": {"K": {"env": "KEY"}}}}, alerts=alerts)
    )
    assert "no guest may hold" in message
