"""A reference to a secret, as written. No message here repeats what it was given."""

import re
from typing import Annotated, Any

from pydantic import model_validator

from fleetspec.spec.model.base import Section, scalar, setting
from fleetspec.spec.model.words import VARIABLE, Command, LocalPath


def _variable(text: str) -> str:
    if not re.fullmatch(VARIABLE, text.replace("{tenant}", "x")):
        raise ValueError("must be the name of a variable; write the name, without `$` or its value")
    return text


class Secret(Section):
    """A reference to a secret, with exactly one of these keys. Offline commands never read it."""

    env: Annotated[str, scalar(_variable, "variable name")] | None = setting(
        None, "An environment variable on the operator's machine."
    )
    file: LocalPath | None = setting(None, "A file on the operator's machine.")
    command: Command | None = setting(
        None, "A command that prints the secret. It runs in the fleet's directory, with no shell."
    )

    @model_validator(mode="before")
    @classmethod
    def _is_reference(cls, value: Any) -> Any:
        entries = list(value.items()) if isinstance(value, dict) else []
        if len(entries) != 1 or entries[0][0] not in cls.model_fields or entries[0][1] is None:
            raise ValueError(
                "must refer to a secret, never hold one; "
                "write {env: NAME}, {file: PATH} or {command: [PROGRAM, ARGUMENT]}"
            )
        return value
