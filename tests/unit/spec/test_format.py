"""What keys mean, and what is said about those that are wrong."""

import copy
import dataclasses
import json
import subprocess
import sys

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from fleetspec import spec
from fleetspec.spec import reference, releases
from fleetspec.spec.files import find_files
from fleetspec.spec.model import quantities
from tests.support.command import CHECKOUT
from tests.support.specs import (
    TEXT,
    clerk,
    desired,
    document,
    host,
    load,
    problems,
    shared,
    with_agent,
    write,
)

MIB, GIB = 2**20, 2**30
EVERYTHING = CHECKOUT / "tests" / "support" / "everything.yaml"


def test_defaults():
    fleet, agent = load(TEXT), clerk(TEXT)
    assert (agent.vcpus, agent.memory, agent.disk, agent.port) == (1, 256 * MIB, 2 * GIB, 8080)
    assert agent.persist is None
    assert (agent.on_incompatible, agent.egress, agent.keys) == ("refuse", (), ("",))
    assert (agent.suspend.idle_after, agent.suspend.waiting_after) == (30, 5)
    assert fleet.hosts["alpha"].storage.path == "/var/lib/fleetspec"
    assert fleet.firecracker.sha256 == releases.CHECKSUMS["1.16.2"]["x86_64"]


def test_a_fleet_cannot_be_changed():
    fleet = load(TEXT)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fleet.name = "other"
    with pytest.raises(TypeError):
        fleet.hosts["beta"] = fleet.hosts["alpha"]


def test_a_host_overrides_its_group_and_a_group_the_fleet():
    fleet = load(
        document(
            hosts={"alpha": host("alpha", group="eu", ssh={"port": 2222}, labels={"rack": "b"})},
            groups={"eu": {"ssh": {"user": "eu", "port": 22}, "labels": {"rack": "a", "z": "1"}}},
            ssh={"user": "ops", "key": "keys/id"},
        )
    )
    alpha = fleet.hosts["alpha"]
    assert (alpha.ssh.user, alpha.ssh.port, alpha.ssh.jump) == ("eu", 2222, None)
    assert alpha.ssh.key == fleet.directory / "keys/id"
    assert alpha.labels == {"rack": "b", "z": "1"}


def test_an_agent_overrides_its_blueprints():
    base = {"memory": "1GiB", "count": 3, "env": {"A": "1", "B": "{tenant}"}, "snapshots": "daily"}
    middle = {"extends": "base", "hooks": {"verify": ["a"]}, "secrets": {"S": {"file": "{tenant}"}}}
    own = {"extends": "middle", "env": {"A": "2"}, "hooks": {"quiesce": ["b"]}, "snapshots": None}
    agent = clerk(document({"clerk": own}, blueprints={"base": base, "middle": middle}))
    assert (agent.memory, agent.keys) == (GIB, ("1", "2", "3"))
    assert agent.env == {"A": "2", "B": "sales"}
    assert (agent.hooks.verify, agent.hooks.quiesce) == (("a",), ("b",))
    assert (agent.secrets["S"].source, agent.snapshots.every) == (("sales",), 86400)


@settings(derandomize=True, max_examples=100)
@given(st.integers(1, 1023), st.sampled_from([2**10, MIB, GIB, 2**40]), st.integers(1, 10**8))
def test_sizes_and_durations_read_back_as_printed(number, scale, milliseconds):
    assert quantities.parse_size(quantities.format_size(number * scale)) == number * scale
    seconds = milliseconds / 1000
    assert quantities.parse_duration(quantities.format_duration(seconds)) == seconds


def test_spellings_of_quantities():
    sizes = ["1536MiB", "1536 MiB", "1536Mi", "1.5GiB", "1.5gib"]
    assert {quantities.parse_size(size) for size in sizes} == {1536 * MIB}
    assert quantities.parse_size("2TB") == 2 * 10**12
    assert {quantities.parse_duration(d) for d in ["90m", "1h30m", "1h 30m", "1.5 h"]} == {5400}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("memory: 512", "512MiB"),
        ("memory: 512M", "512MiB"),
        ("memory: 1GB", "whole number of MiB"),
        ("memory: 1,5GiB", "1.5GiB"),
        ("memory: 1MiB", "64MiB"),
        ("memory: 9GiB", "alpha, has 8GiB"),
        ("memory:", "no value"),
        ("vcpus: 6", "alpha, has 4"),
        ("vcpus: 0.5", "whole number"),
        ("vcpus: true", "whole number"),
        ("port: 0800", "octal"),
        ("port: 0x50", "plain digits"),
        ("port: 80:80", "plain digits"),
        ("port: 70000", "65535"),
        ("count: 1e3", "plain digits"),
        ("protect: maybe", "true"),
        ("prot: 80", "did you mean `port`"),
        ("gpus: 1", "service"),
        ("images: web", "did you mean `image`"),
        ("quiesce: [sync]", "move it under `tenants.NAME.agents.NAME.hooks`, or remove it"),
        ("clients: {}", "move it under `tenants.NAME`, or"),
        ("command: [serve]", "move it under `images.NAME` or"),
        ("ingress: {port: 443}", "move it to the top level, or"),
        ("suspend: interactiv", "did you mean `interactive`"),
        ("on_incompatible: coldboot", "did you mean `cold_boot`"),
        ("extends: base", "blueprints"),
        ("persist: /data", "list"),
        ("persist: [/data/../etc]", "absolute path"),
        ("persist: [/]", "cannot be kept"),
        ("hooks: {verify: ls -l}", "[program, argument]"),
        ("env: [A=b]", "mapping"),
        ("env: {A: }", "no value"),
        ("env: {FLEETSPEC_ID: x}", "reserved"),
        ("secrets: {../../x: {env: A}}", "variable name"),
        ("renamed_from: clerk", "still an agent"),
        ("egress: [example.com]", "PORT"),
        ("egress: ['169.254.7.7:80']", "link-local"),
        ("egress: ['[fe80::1]:80']", "link-local"),
        ("egress: ['[::ffff:169.254.7.7]:80']", "link-local"),
        ("egress: ['127.0.0.1:80']", "host itself"),
        ("egress: ['10.0.0.1/8:80']", "network"),
        ("egress: ['a; flush ruleset:80']", "no host"),
        ("wake: ['0 25 * * *']", "hour"),
    ],
)
def test_a_wrong_key_of_an_agent(line, words):
    [(number, message)] = problems(with_agent(line))
    assert (number, words in message) == (15, True), message


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("firecracker: {version: 1.10}", "`1.10`"),
        ("firecracker: {version: 1.16.1}", "allow_unsupported"),
        ("firecracker: {version: 1.18.0}", "sha256"),
        ("storage: {path: '/srv/my fleet'}", "only letters"),
        ("storage: {path: /srv/%n}", "only letters"),
        ("storage: {path: /var/lib/}", "belongs to the system"),
        (f"storage: {{path: /srv/{'x' * 60}}}", "too long"),
        ("storage: {reserve: 10}", "no unit"),
        ("ssh: {user: -oProxyCommand=x}", "user name"),
        ("ssh: {jump: 'a b'}", "HOST[:PORT]"),
        ("rollout: [{group: defualt}]", "did you mean `default`"),
        ("rollout: [{group: default, saok: 1m}]", "did you mean `soak`"),
        ("agents: {clerk: {}}", "move it under `tenants.NAME` or"),
        ("hooks: {verify: [check]}", "under `blueprints.NAME` or under `tenants.NAME.agents.NAME`"),
        ("rollout: [{group: default}, {group: default}]", "twice"),
        ("rollout: [{group: default, batch: 0%}]", "selects nothing"),
        ("blueprints: {a: {extends: b}, b: {extends: a}}", "a -> b -> a"),
        ("blueprints: {a: {count: 2, per_user: {max: 2}}}", "keep one"),
        ("suspend_policies: {quick: {idle_after: 1:30}}", "1h30m"),
        ("snapshot_policies: {none: {keep: {}}}", "keeps nothing"),
        ("review: {mine: {level: fail}}", "no `flag`"),
        ("risk_policies: {r: {tiers: {low: {}}}}", "`critical` is used but not defined"),
    ],
)
def test_a_wrong_section(line, words):
    [(number, message)] = problems(f"{TEXT}{line}\n")
    assert (number, words in message) == (15, True), message


@pytest.mark.parametrize("name", ["..", "a/b", "-rf", "a b", "A", "%n", "x" * 64, "a\n", ""])
def test_names_that_are_unsafe_in_paths_or_units_are_refused(name):
    for content in (document({name: {}}), document(hosts={name: host("alpha")})):
        [(_, message)] = problems(content)
        assert "not a valid name" in message


@pytest.mark.parametrize(
    ("selector", "words"),
    [
        ({"labels": {"region": "eur"}}, "did you mean `eu`"),
        ({"labels": {"regoin": "eu"}}, "did you mean `region`"),
        ({"group": "spares"}, "did you mean `spare`"),
        ({"group": "spare"}, "no host matches"),
    ],
)
def test_a_selector_that_matches_nothing_is_an_error(selector, words):
    hosts = {"alpha": host("alpha", labels={"region": "eu"})}
    [(_, message)] = problems(document(None, hosts, {"hosts": selector}, groups={"spare": {}}))
    assert words in message


def test_all_errors_come_in_one_pass_and_none_follows_from_another():
    content = with_agent("memroy: 1GiB", "suspend: nap", "port: 1", "port: 2")
    content = content.replace("{env: SALES_KEY}", "oops").replace("command:", "comand:")
    content += "      other: {image: wbe}\n      third: {imgae: web}\n"
    assert [line for line, _ in problems(content)] == [8, 11, 15, 16, 18, 19, 20]


def test_an_error_on_a_line_hides_no_other_on_it():
    content = TEXT + "      other: {port: 1, port: 2, image: wbe, vcpus: x}\n"
    assert [line for line, _ in problems(content)] == [15, 15, 15]


@pytest.mark.parametrize(
    "line",
    [
        "secrets: {A: hunter2}",
        "secrets: {A: {hunter2}}",
        "secrets: {A: [hunter2]}",
        "secrets: {A: {value: hunter2}}",
        "secrets: {A: {env: hunter2-hunter2}}",
        "secrets: {A: {command: echo hunter2}}",
        "secrets: {A: *hunter2}",
        "secrets: {A: !hunter2 }",
        "secrets: {A: 'hunter2}",
        "secrets: {A: @hunter2}",
        "secrets: {A=hunter2}",
        "secrets: {A: pass,hunter2}",
        "secrets: hunter2",
        "env: {TOKEN=hunter2: a, TOKEN=hunter2: b}",
        "env: {TOKEN:hunter2, TOKEN:hunter2}",
        "token: hunter2",
        "token:hunter2: x",
    ],
)
def test_no_message_repeats_a_would_be_secret(line):
    assert "hunter2" not in str(problems(with_agent(line)))


def test_a_password_in_a_url_is_refused_and_not_repeated():
    [(_, message)] = problems(TEXT + "guest: {mirror: 'https://me:hunter2@m.example'}")
    assert "password" in message
    assert "hunter2" not in message


def test_a_missing_copy_source_is_named():
    [(line, message)] = problems(TEXT.replace("packages: [busybox]", "copy: {./app: /app}"))
    assert (line, "`./app` does not exist" in message) == (8, True)


def paths_in(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in children:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from paths_in(child, (*path, key))


FULL = YAML(typ="safe", pure=True).load(EVERYTHING)
ODD = [
    None,
    "",
    "x",
    "0",
    "vm",
    [],
    [None],
    ["x"],
    [[]],
    [{}],
    {},
    {"x": None},
    {"key": "x"},
    "gone",
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(list(paths_in(FULL))), st.sampled_from(ODD)), max_size=3))
def test_any_value_in_any_place_renders_or_is_explained(edits):
    content = copy.deepcopy(FULL)
    for path, value in sorted(edits, key=lambda edit: -len(edit[0])):
        holder = content
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = copy.deepcopy(value)
        if value == "gone" and isinstance(holder, dict):
            del holder[path[-1]]
    try:
        assert desired(content)
    except spec.SpecError as error:
        assert error.problems
        assert all("; " in problem.message for problem in error.problems)


def test_the_json_schema_accepts_good_files_and_rejects_bad_ones():
    schema = json.loads(json.dumps(reference.json_schema()))
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    examples = [file for path in CHECKOUT.glob("inventories/*/") for file in find_files(path)]
    for file in (EVERYTHING, *examples):
        validator.validate(YAML(typ="safe", pure=True).load(file))
    for agents in ({"a": {"memroy": "1GiB"}}, {"a": {"vcpus": 0}}, {"A B": {}}):
        assert not validator.is_valid(document(agents))


def test_the_json_schema_accepts_the_reference_fleet():
    for file in find_files(shared("acme")):
        jsonschema.validate(YAML(typ="safe", pure=True).load(file), reference.json_schema())


def test_the_reference_page_is_current():
    assert (CHECKOUT / "docs" / "spec.md").read_text().endswith(reference.markdown()), (
        "replace all of docs/spec.md from `## Keys` with `fleetspec schema --format markdown`"
    )


def test_offline_commands_import_nothing_that_connects(tmp_path):
    program = (
        "import sys; from fleetspec.cli.main import app;"
        "app(['validate', '-f', sys.argv[1]], standalone_mode=False);"
        "print({'pyinfra', 'gevent', 'paramiko'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, write(tmp_path, TEXT)])
    assert output.endswith(b"1 instance\nset()\n")
