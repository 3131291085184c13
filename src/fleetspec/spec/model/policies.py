"""Named policies that agents refer to, and the rules that review a change."""

from typing import Literal, Self

from pydantic import model_validator

from fleetspec.contract.risk import TierName
from fleetspec.spec.model.base import REQUIRED, Many, Section, Table, setting
from fleetspec.spec.model.quantities import (
    Count,
    Delay,
    Duration,
    Flag,
    Interval,
    Number,
    Sample,
    Threshold,
    ThresholdOrNever,
    UnresponsiveAfter,
)
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.words import Name, Text, Url

FlagName = Literal[
    "refused",
    "destroyed",
    "restarted",
    "host_removed",
    "egress_widened",
    "egress_open",
    "store_shared",
    "client_widened",
    "risk_lowered",
    "consistency_weakened",
    "retention_shortened",
    "protection_removed",
    "review_weakened",
    "deploy_changed",
]


class SuspendPolicy(Section):
    """When an agent sleeps.

    With `auto`, each instance takes the threshold that would have cost least over its own recent
    pauses, given its measured sleeps and wakes and the fleet's `prices`. It lies between 1 s and 30
    minutes, and `agent show` prints it. Without prices, only time awake counts.

    An instance earns its `delay_budget` as it works, and each wake spends some. The less it has
    left, the later it sleeps. So that an instance that is hardly used costs only storage, it may
    owe three wakes, and after 30 minutes it sleeps in any case. Its history is saved at each sleep,
    and moves with it.

    With `cold_after`, a backup round downloads a long sleeper's backup, compares it with its
    manifests, and only then deletes the host's copy of its disk, memory and checkpoints. Its row,
    key, manifests and logs stay. A request, or any command that needs the files, fetches them all,
    and fails with 503 while the bucket is down. An instance with an open action, a problem or a
    quarantine is kept on the host. Without `cold_after` and `failover`, a host fetches its cold
    instances, which it must have done before `backup` is removed or names an empty bucket.
    """

    idle_after: ThresholdOrNever = setting(
        REQUIRED, "Sleep after this long with no request, hold or CPU work."
    )
    waiting_after: Threshold | None = setting(
        None, "Sleep after only waiting this long for a service or an approval."
    )
    delay_budget: Delay = setting(
        "1%",
        "With `auto`, the delay that wakes may add: a share of the time in requests and work, a "
        "mean for each call such as 200ms, or `none`.",
    )
    wake_timeout: Interval = setting("30s", "How long a wake may take.")
    verify_disk: Literal["changed", "always"] = setting(
        "changed", "Hash the disk and memory at a wake only if their files changed, or every time."
    )
    unresponsive_after: UnresponsiveAfter = setting(
        "3m", "A guest that has not answered for this long is replaced from its disk. At least 30s."
    )
    ready_for: Duration = setting(
        "1h", "Keep a sleeper's memory unsealed for this long, so that it wakes sooner. 0s: never."
    )
    cold_after: Interval | None = setting(
        None, "After this long asleep, keep an instance only in the bucket. It needs `backup`."
    )

    @model_validator(mode="after")
    def _uses_its_budget(self) -> Self:
        is_auto = "auto" in (self.idle_after, self.waiting_after)
        if "delay_budget" in self.model_fields_set and not is_auto:
            raise ValueError("has a `delay_budget`, but no `auto` threshold; add one, or remove it")
        return self


class Keep(Section):
    """Which checkpoints survive pruning. A checkpoint is kept if any key selects it."""

    within: Duration = setting("0s", "Keep all checkpoints younger than this.")
    daily: Count = setting(0, "Keep the newest of each day, for this many days.")
    weekly: Count = setting(0, "Keep the newest of each week, for this many weeks.")

    @model_validator(mode="after")
    def _keeps_something(self) -> Self:
        if not (self.within or self.daily or self.weekly):
            raise ValueError("keeps nothing; give `within`, `daily` or `weekly`, or remove it")
        return self


class Drill(Section):
    """Trial restores, in a sandbox."""

    every: Interval = setting(REQUIRED, "The time between drills.")
    sample: Sample = setting("100%", "The share of the agent's instances to try.")


class SnapshotPolicy(Section):
    """Scheduled checkpoints.

    Unlike a written policy, the default one:

    - prunes only checkpoints taken under it;
    - keeps unnamed ones from `snapshot create` for 14 days, and the last 50 from risk tiers;
    - spreads the first checkpoints over a day, starting after an hour;
    - pauses, with a warning, at 80% of `budget.storage` or under twice `storage.reserve`.
    """

    every: Interval | None = setting(None, "How often to checkpoint, if the agent has run since.")
    keep: Keep | None = setting(None, "What pruning keeps. Without it, nothing is pruned.")
    drill: Drill | None = setting(None, "Trial restores that test the checkpoints.")


class ActionReview(Section):
    """Limits on what an action may change."""

    deny_paths: Many[Text] = setting([], "Globs of paths that must not change.")
    max_changed_files: Count | None = setting(None, "The most files that may change.")
    otherwise: Literal["rollback", "sandbox", "ask"] | None = setting(
        None,
        "What happens on a breach. The default is a rollback. If that would undo other callers' "
        "work, or no review was possible, an approver is asked or the agent is quarantined.",
    )


class Approval(Section):
    """Who must agree to an action."""

    by: Name = setting(REQUIRED, "One of the tenant's `approvers`.")
    within: Interval = setting("24h", "After this, the action is rejected.")


class Tier(Section):
    """The precautions for one tier of risk."""

    checkpoint: Literal["none", "vm", "group"] = setting("none", "What to capture beforehand.")
    review: ActionReview | None = setting(None, "Limits that are checked after the action.")
    approval: Approval | None = setting(None, "Who must approve first. `critical` requires it.")


class Condition(Section):
    """A test of one argument."""

    min: Number | None = setting(None, "The argument's lowest value.")
    max: Number | None = setting(None, "The argument's highest value.")
    equals: Text | None = setting(None, "The argument's exact value.")


class RiskRule(Section):
    """A rule assigns a tier to the calls that match all its other keys.

    A doubt can only raise a tier. A call that servers could read in several ways gets the highest
    tier of any reading, and one that cannot be parsed gets at least `default`. These are doubts:

    - a deeper path than `/quotes/*`; `/quotes/**` is any depth, and `/quotes**` includes `/quotes`;
    - a tool that matches `search_*` but also says that it writes, such as `search_replace`;
    - a value inside a list, a JSON string or `items[0][amount]`;
    - a missing argument for `min`, `max` or `equals: false`, and another spelling of a boolean.

    `false`, `f`, `no`, `n`, `off`, `0` and `null` count as false. A missing number is no doubt in a
    read or model call that the rule does not name. A separate elicitation answer gets the highest
    tier of the tools whose rules read its fields. `validate` refuses a path that repeats the end of
    the service's `url`; for a real `/api/api/x`, write `/[a]pi/x`.

    A call in a [workspace](workspaces.md#risky-commands) gets the highest tier of its steps. The
    steps of `sh -c SCRIPT` are its simple commands, with their quotes removed, and the targets of
    its redirections. These are doubts:

    - a command behind a prefix or a directory, such as `sudo rm` or `/bin/rm`;
    - a command inside an argument, as in `ssh host 'rm x'`;
    - the removal or move of a directory below which `writes` may match.

    `when` can test `terminal`, `stdin`, `uid` and `cwd`. A command of over 65,536 characters or
    1,000 steps cannot be parsed.
    """

    tier: TierName = setting(REQUIRED, "The tier of the matching calls.")
    service: Name | None = setting(None, "The service called.")
    kind: Literal["http", "model", "mcp", "guest", "workspace"] | None = setting(
        None,
        "The service's kind, `guest` for a tool that the agent runs itself, or `workspace` for a "
        "client's commands and changes of files.",
    )
    method: Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"] | None = setting(
        None, "The HTTP method."
    )
    path: Text | None = setting(None, "A glob of the path.")
    tool: Text | None = setting(None, "A glob of the tool's name.")
    command: Text | None = setting(
        None, "A glob of a workspace's command. `git push *` also matches it with no argument."
    )
    writes: Text | None = setting(
        None, "A glob of an absolute path that a workspace writes, moves or removes."
    )
    when: Table[Text, Condition] = setting({}, "Tests of arguments, by name; `a.b` is nested.")


class Classifier(Section):
    """A service of your own that may raise a call's tier, and can never lower it.

    The host posts JSON with `fleet`, `tenant`, `agent`, `instance`, `kind`, `service`, `method`,
    `path`, `query`, `tool`, the rules' `tier`, and `body` as text or else `body_base64`. It sends
    no header of the call. The answer is `{"tier": "high"}`, and a tier that the policy lacks
    becomes the next higher one. After any other answer, a redirect or none in time, the call is
    critical, and `audit` says why. The host does not ask about calls that are critical already, or
    MCP's own reads.
    """

    url: Url = setting(REQUIRED, "Where to post each call.")
    bearer: Secret | None = setting(None, "A bearer token.")
    timeout: Interval = setting("5s", "How long it may take to answer.")
    insecure: Flag = setting(False, "Allow an http:// URL away from loopback.")


class RiskPolicy(Section):
    """How an agent's actions are classified and guarded.

    For [tools in the guest](services.md#without-a-framework), rules see dates, UUIDs, decimals and
    paths as text, enums as values, and durations as seconds. `gate.undone()` lists which of the
    last 200 actions were undone or have an unknown outcome, each with `id`, `what`, `tier`,
    `state`, `detail`, `sent`, `arguments` and `result`. Other languages send JSON to
    `FLEETSPEC_GATEWAY_URL`, where any status but 200 forbids the tool:

    - `POST /begin` takes `tool`, `arguments` and an optional `key`, which a replay repeats. It
      answers with `id`, `run`, and the earlier `result` if `run` is false.
    - `POST /end` takes `id` and `result`.
    - `GET /undone` answers with `actions`.
    """

    tiers: Table[TierName, Tier] = setting(
        REQUIRED, "Any of `low`, `medium`, `high` and `critical`."
    )
    default: TierName = setting("critical", "The tier of a call that no rule matches.")
    rules: Many[RiskRule] = setting([], "The first rule that matches a call decides its tier.")
    classifier: Classifier | None = setting(None, "A second opinion. It needs a `critical` tier.")


class ReviewRule(Section):
    """A rule makes `diff` warn or fail. One with a built-in rule's name overrides its keys.

    - `refused`: `apply` would refuse the change, whatever the rule says.
    - `destroyed`: an instance loses its state. `restarted`: its image, command, size, port or `env`
      changes.
    - `host_removed`, `protection_removed`: a host, or `protect`, is removed.
    - `egress_widened`: an agent gains a destination or service. `egress_open`: that destination is
      wider than an IPv4 /8 or IPv6 /16.
    - `store_shared`: a store becomes shared, or a shared one moves.
    - `client_widened`: a client or an operator is new, or gains agents, scopes, a role or tenants,
      or an agent gains `public_ports`.
    - `risk_lowered`: a call may get a lower tier, a tier loses a precaution, an approver is added,
      or a classifier is removed.
    - `consistency_weakened`: a group, store, model pin or `quiesce` hook is dropped, or a group
      becomes `crash`.
    - `retention_shortened`: checkpoints or backups become rarer, or `keep`, `expire_after` or
      `persist` keeps less.
    - `review_weakened`: a rule or a test is removed or relaxed.
    - `deploy_changed`: a file or a setting of the fleet's own deploys or checks changes.
    """

    flag: FlagName | None = setting(None, "The kind of change. A new rule needs it.")
    level: Literal["fail", "warn", "off"] = setting("warn", "`fail` makes `diff` exit 1.")
    tenants: Many[Name] = setting([], "Match only changes to these tenants' agents.")
    over: Count = setting(0, "Match only if more instances than this are affected in all.")
    message: Text = setting("", "What to tell the reviewer.")
