"""The tiers of a workspace's commands and writes."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract.risk import TIERS, Condition, RiskPolicy, Rule, Tier
from fleetspec.policy import commands, intents, risk

POLICY = RiskPolicy(
    tiers=dict.fromkeys(TIERS, Tier()),
    default="medium",
    rules=(
        Rule(kind="workspace", when={"terminal": Condition(equals="true")}, tier="high"),
        Rule(command="git push *", tier="critical"),
        Rule(command="rm -rf *", tier="high"),
        Rule(writes="/etc/**", tier="critical"),
        Rule(writes="/tmp/**", tier="low"),
        *(Rule(command=f"{name} *", tier="low") for name in ("git", "echo", "cd", "ls")),
        Rule(tool="*", tier="low"),
    ),
)


def tier(operation="run", **arguments):
    given = json.dumps({"cwd": "/tmp", "terminal": False, **arguments}).encode()
    return risk.classify(POLICY, intents.of_workspace(operation, given))


def of_script(script):
    return tier(command=["/bin/bash", "-l", "-c", script])


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("git status", "low"),
        ("ls", "low"),
        ("echo 'a; b' && ls | ls 2>&1 > /dev/null # git push", "low"),
        ("if ls; then echo yes > out; fi", "low"),
        ("make", "medium"),
        ("", "medium"),
        ("ls; make", "medium"),
        ("PATH=. ls", "medium"),
        ("./ls", "medium"),
        ('echo "$(make)"', "medium"),
        ("echo `make`", "medium"),
        ("ls <(make)", "medium"),
        ("echo x > /opt/x", "medium"),
        ("git push", "critical"),
        ("ls&&git   push origin", "critical"),
        ("ls\ngit \\\n push", "critical"),
        ("'git' p\"us\"h", "critical"),
        ("echo a#b; git push", "critical"),
        ("sudo -u root /usr/bin/git push", "critical"),
        ("ls $(git push)", "critical"),
        ("echo \"bash -c 'git push'\"", "critical"),
        ("sh <<< 'git push'", "critical"),
        ("cat <<E\nit's\nE\ngit push", "critical"),
        ("(cd /; rm -rf x) &", "high"),
        ("echo x >>/etc/passwd", "critical"),
        ("echo x 2> ../etc//passwd", "critical"),
        ("cd /etc && echo x &> passwd", "critical"),
        ("ls " * 30_000, "critical"),
        ("ls;" * 1001, "critical"),
    ],
    ids=lambda value: value[:30],
)
def test_a_script_gets_the_highest_tier_of_its_steps(script, expected):
    assert of_script(script) == expected


def test_a_program_a_terminal_and_changes_of_files():
    assert (
        tier(command=["git", "push"]) == tier(command=["env", "sh", "-c", "git push"]) == "critical"
    )
    assert (tier(command=["ls"]), tier(command=["ls"], terminal=True)) == ("low", "high")
    assert [tier("write", paths=[each]) for each in ("/tmp/a", "/etc/a/b", "/a")] == [
        *("low", "critical", "medium")
    ]
    assert tier("move", paths=["/tmp/a", "/etc/a"]) == tier("remove", paths=["/etc"]) == "critical"
    assert tier("remove", paths=["/tmp/etc"]) == "low"
    assert tier(command="not a list") == "critical"


def test_these_rules_match_no_other_kind_of_call():
    call = intents.of_tool("shell", b'{"command": ["git", "push"]}')
    assert risk.classify(POLICY, call) == "low"


WORDS = st.lists(st.text("ab $;'\"\\`(#>\n", min_size=1, max_size=6), max_size=4)


@given(st.text("ab $;&|'\"\\`()#<>\n2", max_size=40))
def test_any_script_gets_a_tier_and_nothing_after_it_lowers_that_of_its_first_line(script):
    assert of_script(f"git push\n{script}") == "critical"


@given(WORDS, st.sampled_from([";", "&&", "|", "\n", "&"]))
def test_no_argument_hides_the_command_after_it(words, operator):
    script = f"echo {shlex.join(words)}{operator}git push"
    assert of_script(script) == "critical"
    first = commands.steps("run", json.dumps({"command": ["sh", "-c", script]}).encode())[0]
    assert first.words == ("echo", *words)
