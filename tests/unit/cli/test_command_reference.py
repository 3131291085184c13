from tests.support import command_reference
from tests.support.command import CHECKOUT


def test_the_command_reference_is_current():
    assert (CHECKOUT / "docs" / "commands.md").read_text() == command_reference.markdown(), (
        "run `python -m tests.support.command_reference > docs/commands.md`"
    )
