"""Puts LangGraph into the image of the part `actions`."""

from tests.support import frameworks


def declare(lab, fleet, stack):
    frameworks.copy_for_guest("guest", lab.directory / "actor/packages")
