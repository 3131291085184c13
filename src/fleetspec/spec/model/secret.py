"""A reference to a secret, as written. No message here repeats what it was given."""

import re
from typing import Annotated, Any

from pydantic import model_validator

from fleetspec.spec.model.base import Section, scalar, setting
from fleetspec.spec.model.words import VARIABLE, Command, LocalPath, Text


def _variable(text: str) -> str:
    if not re.fullmatch(VARIABLE, text.replace("{tenant}", "x")):
        raise ValueError("must be the name of a variable; write the name, without `$` or its value")
    return text


class Secret(Section):
    """A reference to a secret, with one of `env`, `file` and `command`.

    Offline commands never read it. A command runs once in a run, however many secrets name it.

    `plan` and `apply` refuse weak values before any host changes; `openssl rand -hex 32` makes a
    good one. A tenant's newest `key`, and a client's or an approver's token, must have 32
    characters without surrounding white space, must not be repetitive, and must differ from the
    fleet's other credentials. One approver may use one token in several groups. An agent's secret
    must differ from the operator's credentials. A value that one of the selected hosts already has
    for that tenant, client, approver or agent goes on working until you rotate it. A recovery
    accepts any value.
    """

    env: Annotated[str, scalar(_variable, "variable name")] | None = setting(
        None, "An environment variable on the operator's machine."
    )
    file: LocalPath | None = setting(None, "A file on the operator's machine.")
    command: Command | None = setting(None, "A command that prints the secret. It has no shell.")
    directory: LocalPath | None = setting(
        None, "Where `command` runs. By default, where this file's relative paths start."
    )
    field: Text | None = setting(
        None, "The source is YAML or JSON, and the secret is this key of it; `a.b` is nested."
    )

    @model_validator(mode="before")
    @classmethod
    def _is_reference(cls, value: Any) -> Any:
        given = dict(value) if isinstance(value, dict) else {}
        given.pop("field", None)
        if "command" in given:
            given.pop("directory", None)
        if len(given) != 1 or all(given.get(key) is None for key in ("env", "file", "command")):
            raise ValueError(
                "must refer to a secret, never hold one; "
                "write {env: NAME}, {file: PATH} or {command: [PROGRAM, ARGUMENT]}"
            )
        return value
