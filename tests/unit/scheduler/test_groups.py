"""Consistency groups in the spec and in plans, and the rules for pins and cuts."""

import asyncio
import base64
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract.groups import Embedding, Pins, Prompts
from fleetspec.guest import survey, trees
from fleetspec.placement.placer import place
from fleetspec.policy import pins
from fleetspec.review.changes import compare
from fleetspec.scheduler.groups.barrier import Barrier
from tests.support.specs import desired, document, load, problems, write

PG = {"type": "postgres", "url": {"env": "PG"}}
EMBEDDING = {"name": "small", "dimensions": 3}
CRM = {"kind": "mcp", "url": "https://crm.example/mcp", "bearer": {"file": "{tenant}/crm"}}


def grouped(services=None, **layers):
    group = dict.fromkeys(("memory", "vector_index", "prompts", "tools", "models"), "none") | layers
    agents = {"clerk": {"consistency_group": "g"}}
    return document(agents, consistency_groups={"g": group}, services=services or {})


def redis(prefix):
    return {"type": "redis", "url": {"env": "REDIS"}, "prefix": prefix}


def test_the_operators_credentials_go_to_the_host_apart_from_the_agents():
    content = grouped({"crm": CRM}, memory=PG, tools={"type": "mcp", "service": "crm"})
    host = desired(content)["alpha"]
    assert {path: str(source) for path, source in host.secrets.items() if "clerk" in path} == {
        "secrets/tenants/sales/groups/clerk/memory.url": "env PG",
        "secrets/tenants/sales/groups/clerk/tools.bearer": "file sales/crm",
    }
    assert host.agents["sales/clerk"].secrets == ()


def test_only_a_host_with_a_database_gets_its_clients():
    assert desired(grouped(memory=PG))["alpha"].config.artifacts.stores
    for content in (document(), grouped(memory="vm")):
        assert not desired(content)["alpha"].config.artifacts.stores


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (grouped(tools={"type": "mcp", "service": "crm"}), "`crm` is not among the services"),
        (
            grouped({"crm": CRM | {"kind": "http"}}, tools={"type": "mcp", "service": "crm"}),
            "give it `kind: mcp`",
        ),
        (grouped(memory=[redis("{instance}")] * 2), "its prefix overlaps that of `g.memory`"),
        (
            grouped(memory=[redis("app:") | {"shared": True}, redis("app:{instance}:")]),
            "its prefix overlaps",
        ),
        (grouped(memory=redis("a b")), "has a space"),
        (grouped(memory=PG | {"schema": "x" * 48 + "{instance}"}), "over 63 bytes"),
        (
            grouped(
                memory={"type": "command", "capture": ["c", "{instance}"]}
                | {"restore": ["r"], "fingerprint": ["f"]}
            ),
            "only some of its commands name {instance}",
        ),
    ],
)
def test_a_group_that_cannot_work_is_refused(content, words):
    assert [words in message for _, message in problems(content)] == [True]


@pytest.mark.parametrize(
    ("after", "said"),
    [
        ({"consistency": "crash"}, ["updated sales/clerk: consistency application -> crash"]),
        (
            {"models": {"chat": "two", "embedding": EMBEDDING | {"name": "other"}}},
            [
                "updated sales/clerk: models: embedding small (3 dimensions, cosine) -> other "
                "(3 dimensions, cosine) (holds its instances until `agent accept`), "
                "models: chat one -> two"
            ],
        ),
        (
            {"vector_index": PG | {"type": "pgvector"}},
            [
                "restarted sales/clerk: env FLEETSPEC_LAYERS",
                "updated sales/clerk: vector_index: none -> pgvector",
            ],
        ),
        ({}, []),
    ],
)
def test_a_plan_says_what_a_change_to_a_group_does(after, said):
    before = {"memory": PG, "models": {"chat": "one", "embedding": EMBEDDING}}
    new = grouped(**before | after)
    fleet = load(new)
    changes = compare(desired(grouped(**before)), desired(new), place(fleet), fleet)
    assert list(map(str, changes)) == said


words = st.sampled_from("ab")
any_pins = st.builds(
    Pins,
    chat=words,
    embedding=st.builds(Embedding, name=words, dimensions=st.integers(1, 2), metric=words),
    prompts=st.fixed_dictionaries({"p": st.builds(Prompts, commit=words, artifact=st.just(""))}),
    tools=st.fixed_dictionaries({"t": st.dictionaries(words, words)}),
    places=st.fixed_dictionaries({"m": words}),
)


@given(any_pins, any_pins)
def test_only_what_state_depends_on_holds_an_agent(had, today):
    found = pins.differences(had, today)
    relied_on = [(each.embedding, each.tools, each.places) for each in (had, today)]
    assert any(difference.holds for difference in found) == (relied_on[0] != relied_on[1])
    assert bool(found) == (had != today)
    assert pins.differences(pins.keeping(had, today), today) == [d for d in found if not d.holds]


@given(st.lists(st.lists(st.integers(0, 5), min_size=3, max_size=3), min_size=2, max_size=4))
def test_no_member_of_a_cut_passes_a_gate_before_all_are_at_it(delays):
    hosts, arrivals = [Barrier(len(delays[n::2]), 60) for n in range(2)], []

    async def member(number):
        for gate, delay in enumerate(delays[number]):
            for _ in range(delay):
                await asyncio.sleep(0)
            arrivals.append(gate)
            await hosts[number % 2].wait(number // 2)
            assert arrivals.count(gate) == len(delays)

    async def lead():
        members = asyncio.gather(*map(member, range(len(delays))))
        while not members.done():
            passed = min(gates.reached for gates in hosts)
            for gates in hosts:
                gates.open(passed)
            await asyncio.sleep(0)
        await members

    asyncio.run(lead())


def test_a_survey_tells_contents_apart_and_follows_no_link(tmp_path):
    (tmp_path / "directory").mkdir()
    (tmp_path / "directory/one").write_text("1")
    (tmp_path / os.fsdecode(b"\xff\n")).write_text("2")
    (tmp_path / "link").symlink_to("/")
    os.mkfifo(tmp_path / "pipe")
    found = dict(survey.walk(tmp_path))
    assert sorted(found) == ["/\\xff\n", "/directory", "/directory/one", "/link", "/pipe"]
    assert found["/directory/one"] != found["/\\xff\n"]
    assert found["/link"] == "link to /"


def test_prompts_arrive_in_pieces_and_replace_the_earlier_ones_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "SHARED", tmp_path / "shared")
    trees.SHARED.mkdir()

    def send(commit, offset, piece, last):
        fields = {"offset": offset, "piece": base64.b64encode(piece), "last": last}
        return trees.receive({"name": "prompts", "commit": commit, **fields})["has"]

    for commit, earlier in (("one", []), ("two", ["one"])):
        source = write(tmp_path / commit, commit, commit)
        archive = Path(shutil.make_archive(source, "gztar", source)).read_bytes()
        assert not send(commit, 0, b"what an interrupted delivery left" * 99, False)
        assert not send(commit, 0, archive[:50], False)
        assert [path.name for path in trees.SHARED.glob("prompts/*")] == earlier
        assert send(commit, 50, archive[50:], True) and send(commit, 0, b"", False)
    assert (trees.SHARED / "prompts/two").read_text() == "two"
    assert sorted(os.listdir(trees.SHARED)) == [".prompts-two", "prompts"]
