"""Files as people save them are read, and anything else is refused with its line."""

import codecs
import csv
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetspec import spec
from fleetspec.errors import UsageError
from fleetspec.spec import text
from tests.support.specs import TEXT, clerk, load, problems, run, shared, tree, with_agent, write

SAVED_AS = {
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 with no mark": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "latin-1 in a comment": f"# Zo\u00eb's fleet\n{TEXT}".encode("latin-1"),
    "typography in a comment": f"# \u201cours\u201d\u00a0\u2014 mine\n{TEXT}",
    "no final newline": TEXT.rstrip(),
    "document markers": f"%YAML 1.2\n---\n{TEXT}...\n",
    "an empty last document": f"{TEXT}---\n",
    "a tab after a colon": TEXT.replace("name: ", "name:\t"),
    "tabs beside a colon in brackets": TEXT.replace("httpd]}", "httpd]}\t# a note").replace(
        "name: shop", "x-to: [a.example:443]\nname:\tshop\t"
    ),
    "quoted numbers": TEXT.replace("vcpus: 4", 'vcpus: "4"'),
    "a no-break space in a size": TEXT.replace("8GiB", "8\u00a0GiB"),
    "anchors": "x-base: &base {image: web}\n" + TEXT.replace("image: web", "<<: *base"),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_every_way_of_saving_gives_the_same_fleet(content):
    fleet, plain = load(content), load(TEXT)
    assert (fleet.name, fleet.hosts, fleet.tenants) == (plain.name, plain.hosts, plain.tenants)


BOMB = "x-0: &a0 [x, x]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
REFUSED = {
    "latin-1": (with_agent("env: {WHO: Zo\u00eb}").encode("latin-1"), 15, "UTF-8"),
    "tab": (TEXT + "\tport: 80\n", 15, "tab"),
    "a tab on an idle line": (TEXT.replace("images:", "\t\nimages:"), 7, "tab"),
    "a tab before a comment": (TEXT.replace("images:", "\t# a note\nimages:"), 7, "tab"),
    "a tab after a dash": (with_agent("persist:", "-\t/data"), 16, "tab"),
    "a key without a value in braces": (with_agent("env: {A:, B: c}"), 15, "space after"),
    "an address that starts with a colon": (with_agent("egress: [::1]"), 15, "quote"),
    "joined files": (TEXT + "\ufeffx-more: 1\n", 15, "U+FEFF"),
    "curly quotes": (with_agent("env: {MODE: \u201cfast\u201d}"), 15, "quotation mark"),
    "dash for a hyphen": (with_agent("persist:", "  \u2013 /data"), 16, "en dash"),
    "dash in a command": (with_agent("hooks: {verify: [ls, \u2014all]}"), 15, "em dash"),
    "no-break indentation": (TEXT + "\u00a0" * 8 + "port: 80\n", 15, "no-break space"),
    "no-break after colon": (with_agent("port:\u00a080"), 15, "no-break space"),
    "zero width": (with_agent("po\u200brt: 80"), 15, "zero width"),
    "hidden line break": (with_agent("# note\u2028        port: 80"), 15, "U+2028"),
    "reversed text": (with_agent("env: {A: '\u202eb'}"), 15, "U+202E"),
    "binary": (b"\x89PNG\x00\x01\x02", 1, "invisible"),
    "nul escape": (with_agent('env: {A: "\\0"}'), 15, "escape"),
    "surrogate escape": (with_agent('env: {A: "\\ud800"}'), 15, "escape"),
    "windows path": (with_agent('env: {A: "C:\\users"}'), 15, "single quotes"),
    "conflict": (TEXT + "<<<<<<< HEAD\n=======\n>>>>>>> other\n", 15, "merge conflict"),
    "fence": (f"```yaml\n{TEXT}```\n", 1, "Markdown"),
    "two documents": (TEXT + "---\nname: other\n", 15, "second document"),
    "empty": ("# nothing yet\n", 1, "empty"),
    "a list": ("- hosts: all\n", 1, "not a mapping"),
    "open quote": (with_agent("health: '/up", "port: 80"), 15, "never closed"),
    "open brace": (with_agent("env: {A: b", "port: 80"), 15, "not closed"),
    "misaligned": (TEXT + "       port: 80\n", 15, "indentation"),
    "key twice": (with_agent("image: web"), 15, "first on line 14"),
    "tag": (with_agent("port: !!python/object:os.system 1"), 15, "tags"),
    "unknown alias": (with_agent("env: *nowhere"), 15, "no anchor"),
    "alias cycle": (with_agent("env: &loop {A: *loop}"), 15, "cycle"),
    "merge of a scalar": (with_agent("<<: 3"), 15, "mappings"),
    "template": (with_agent("port: {{ port }}"), 15, "quote"),
    "alias bomb": (BOMB, 18, "aliases expanded"),
    "deep": ("a: " + "[" * 100_000, 1, "nested"),
    "long value": (with_agent("health: /" + "a" * 70_000), 15, "longer than"),
}


@pytest.mark.parametrize(("content", "line", "word"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_read_is_refused_once_with_its_line(content, line, word):
    [(found, message)] = problems(content)
    assert (found, word in message, "; " in message) == (line, True, True), message


@pytest.mark.parametrize(
    "value", ["no", "On", "1.10", "0755", "0x1F", "1e3", "22:22", "2026-01-01", ".inf", "a\u2014b"]
)
def test_text_stays_as_written(value):
    assert clerk(with_agent("env:", f"  NO: {value}")).env == {"NO": value}


def test_a_colon_may_stand_in_a_flow_scalar():
    assert clerk(with_agent("egress: [a.example:443]")).egress == ("a.example:443",)


def test_an_oversized_file_is_refused_unread(tmp_path):
    os.truncate(write(tmp_path, TEXT) / "fleet.yaml", text.MAX_FILE_BYTES + 1)
    with pytest.raises(spec.SpecError, match="larger than 16MiB"):
        spec.load(tmp_path)


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(write(tmp_path, TEXT) / "pipe.yaml")
    with pytest.raises(spec.SpecError, match=r"pipe\.yaml:1: this is not a regular file"):
        spec.load(tmp_path)


def test_sections_merge_across_files_and_tenants_directories(tmp_path):
    write(tmp_path, TEXT)
    write(tmp_path, "version: 1\ntenants: {hr: {key: {env: HR}}}", "tenants/eu/hr.yml")
    write(tmp_path, "", "empty.yaml")
    write(tmp_path, "stages: [test]", ".gitlab-ci.yml")
    write(tmp_path, "anything: else", "notes/config.yaml")
    assert list(spec.load(tmp_path).tenants) == ["hr", "sales"]
    assert list(spec.load(tmp_path / "fleet.yaml").tenants) == ["sales"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("more.yaml", "tenants:\n  sales: {}", r"more.yaml:2: `sales` is defined twice.*yaml:10"),
        ("more.yaml", "name: other", "more.yaml:1: `name` is defined twice"),
        ("more.yaml", "tenats: {}", "more.yaml:1: .*did you mean `tenants`"),
        ("mkdocs.yml", "site_name: x\nnav: []", "mkdocs.yml:1: .*move it out"),
        ("compose.yaml", "services: {db: {image: x}}", "compose.yaml:1: .*move it out"),
    ],
)
def test_a_second_file_is_never_quietly_dropped(tmp_path, name, content, expected):
    with pytest.raises(spec.SpecError, match=expected) as caught:
        spec.load(write(write(tmp_path, TEXT), content, name))
    assert len(caught.value.problems) == 1


def test_a_missing_fleet_says_how_to_name_one(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(UsageError, match="-f PATH"):
            spec.load(path)


EDITS = st.tuples(
    st.integers(0, len(TEXT)),
    st.integers(0, 12),
    st.text("{}[]:,-?*&!|>'\"#%@<\\ \n\t~a1\u00a0\u201c", max_size=4),
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_any_slip_of_the_hand_loads_or_is_explained(edits):
    content = TEXT
    for start, length, typed in edits:
        content = content[:start] + typed + content[start + length :]
    try:
        assert load(content).hosts
    except spec.SpecError as error:
        assert error.problems
        for problem in error.problems:
            assert 1 <= problem.position.line <= content.count("\n") + 1
            assert "; " in problem.message
            assert "\n" not in problem.message


def test_the_shared_cases_get_their_results(tmp_path):
    cases = shared("specs")
    assert run("render", "-f", cases / "clean.yaml", "--out", tmp_path / "clean").returncode == 0
    for row in csv.DictReader((cases / "expected.tsv").read_text().splitlines(), delimiter="\t"):
        file, out = cases / f"{row['case']}.yaml", tmp_path / row["case"]
        result = run("render", "-f", file, "--out", out)
        if row["result"] == "same":
            assert tree(out) == tree(tmp_path / "clean"), row
        else:
            assert result.returncode == 2, row
            assert result.stderr.startswith(f"{file}:{row['line']}: "), row
            assert row["mentions"] in result.stderr.partition(": ")[2], row
