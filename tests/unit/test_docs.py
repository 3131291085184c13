"""The manual's links lead somewhere, and its commands exist."""

import re

import pytest
import typer

from fleetspec.cli.main import app
from tests.support.command import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
OTHERS = [
    CHECKOUT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "examples/poisoned-memory.md")
]
ROOT = typer.main.get_command(app)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def unknown_words(line):
    """Of a command line without `fleetspec`: a subcommand or options that it does not have."""
    command, words = ROOT, re.split(r" -- | [#|&>]", line)[0].split()
    while words and hasattr(command, "commands") and words[0].isalpha():
        if words[0] not in command.commands:
            return [words[0]]
        command = command.commands[words.pop(0)]
    known = {name for parameter in command.params for name in parameter.opts} | {"--help"}
    return sorted(set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", " ".join(words))) - known)


@pytest.mark.parametrize("page", [*PAGES, *OTHERS], ids=lambda page: page.name)
def test_links_and_commands(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
    lines = re.findall(r"(?:`|^\$ |^sudo |&& )fleetspec ([^`\n]*)", text, re.MULTILINE)
    for block in re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        lines += re.findall(r"^fleetspec (.*)", block, re.MULTILINE)
    lines += re.findall(rf"`((?:{'|'.join(ROOT.commands)}) [^`\n]*--[^`\n]*)`", text)
    assert {line: unknown_words(line) for line in lines if unknown_words(line)} == {}


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([^)#]*\.md)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}


def test_the_manual_stays_short():
    """The generated reference does not count."""
    written = (
        page.read_text().partition("\n## Keys\n")[0]
        for page in (*PAGES, CHECKOUT / "CONTRIBUTING.md")
        if page.stem != "commands"
    )
    assert sum(len(text.split()) for text in written) <= 20_000
