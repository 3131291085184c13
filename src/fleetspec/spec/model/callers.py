"""Who may call a tenant's agents, operate them, or approve their actions."""

from typing import Annotated, Self

from pydantic import model_validator

from fleetspec.contract.access import DEFAULT_RATE, Role, Scope
from fleetspec.contract.risk import WebhookFormat
from fleetspec.spec.model.base import REQUIRED, Many, OneOrMany, Section, Table, setting
from fleetspec.spec.model.quantities import (
    Flag,
    whole,
)
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.words import (
    Name,
    PublicKey,
)


class Client(Section):
    """An application that calls a tenant's agents."""

    tokens: OneOrMany[Secret] = setting(
        REQUIRED, "Its token of 32 or more random characters, or two while rotating."
    )
    agents: Many[Name] = setting([], "Limits it to these agents. Leave it out to allow all.")
    scopes: Many[Scope] = setting(
        ["call"],
        "`call` sends requests to agents. In the [API](api.md), `read` looks at instances and "
        "their logs, and `manage` creates, changes and erases them. `workspace` runs commands "
        "and reaches files and ports in them, as any user, and so sees the agent's secrets.",
    )
    rate: Annotated[int, whole(1, 10**6)] = setting(
        DEFAULT_RATE, "The requests that it may send each host in a second."
    )


class Operator(Section):
    """A person who runs day-to-day commands [without SSH](api.md#operators). It needs `ingress`.

    - A `viewer` runs `status`, `audit`, `agent list`, `show` and `logs`, `snapshot list` and
      `show`, and `action list` and `show` without the arguments. In the API, it has `read`.
    - An `operator` also runs `agent call`, `sleep`, `wake`, `fork` and `quarantine`, and `snapshot
      create`, `restore`, `verify`, `pin` and `drill`, and has all of the API but deletions,
      tokens and workspaces.
    - An `admin` also runs `agent exec`, `shell`, `cp`, `port-forward`, `erase`, `accept` and
      `quarantine --release`, and `snapshot diff`. In the API, it deletes and has `workspace`. No
      risk rule applies to its work in an instance.

    Hosts store only a digest of the token, and logs come with the agent's secrets masked.
    """

    role: Role = setting(REQUIRED, "What the person may do.")
    token: OneOrMany[Secret] = setting(
        REQUIRED, "The token of 32 or more random characters, or two while rotating."
    )
    tenants: Many[Name] = setting([], "Limits the person to these. Leave it out to allow all.")


class Approver(Section):
    """A person who may approve actions."""

    public_key: PublicKey | None = setting(None, "The SSH key that signs the person's approvals.")
    token: Secret | None = setting(
        None, "The person's token for the [console](console.md#approvals)."
    )

    @model_validator(mode="after")
    def _can_prove_identity(self) -> Self:
        if not (self.public_key or self.token):
            raise ValueError("has no way to approve; give `public_key` or `token`")
        return self


class Notify(Section):
    """A webhook that receives notifications.

    The `slack` format has `text`, `fleet`, `host`, `instance`, `event` and `detail`. An approval
    adds `id`, `tier`, `what`, `approvers`, `expires`, `repeats`, `page` and `url`. `teams` posts an
    Adaptive Card to a workflow, whose history alone shows a failure. `discord` posts a code block.
    `pagerduty` triggers an Events API v2 `error`, or `warning` for an approval, with the fields in
    `custom_details`. Equal messages join one incident. Markup and mentions are disabled, and long
    text loses its middle.
    """

    webhook: Secret = setting(REQUIRED, "The URL to post to.")
    format: WebhookFormat = setting(
        "slack", "The [body](operations.md#alerts) to post. `slack` also suits your own receiver."
    )
    routing_key: Secret | None = setting(None, "The integration key, for `pagerduty`.")
    insecure: Flag = setting(False, "Allow an http:// URL away from loopback.")

    @model_validator(mode="after")
    def _has_a_key_for_pagerduty(self) -> Self:
        if self.format == "pagerduty" and not self.routing_key:
            raise ValueError("has the format `pagerduty`, which needs a key; give `routing_key`")
        if self.format != "pagerduty" and self.routing_key:
            raise ValueError("has an unused `routing_key`; remove it, or add `format: pagerduty`")
        return self


class Approvers(Section):
    """A group of people. Any one of them may approve."""

    members: Table[Name, Approver] = setting(REQUIRED, "The people, by name.")
    notify: Notify | None = setting(None, "Where approvals are announced.")
