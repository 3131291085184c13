"""Names a per-user instance as TENANT/AGENT/ID wherever the user's key must not appear."""

import re
import threading
from collections.abc import Callable, Iterable
from urllib.parse import quote

import msgspec

from fleetspec.contract import layout, users
from fleetspec.contract.control import AuditEvent
from fleetspec.contract.names import split_name
from fleetspec.contract.wording import one_line
from fleetspec.scheduler.state.database import Database
from fleetspec.scheduler.state.rows import InstanceRow, instance_name
from fleetspec.scheduler.system.release import Release

UNKNOWN_USER = "(user)"  # It stands for a key that has no instance on this host.

_NAME_START = re.compile(r"(?<![\w./-])([\w-]+)/([\w-]+)/(?=.)", re.DOTALL)
_NAME_END = re.compile(r"""(?=[`'")]*[:;,.]?(?:\s|\Z))""")
_COPY_KEY = r"(?:fork|drill|survey|tryout)-[0-9a-f]{1,8}"
# After an agent's name, these are no user's key: an id, a shard, a copy or the placeholder.
_IMPERSONAL = re.compile(
    rf"(?:[0-9a-f]{{{layout.INSTANCE_ID_LENGTH}}}|[0-9]{{2}}|{_COPY_KEY}|{re.escape(UNKNOWN_USER)})"
    + _NAME_END.pattern
)
_SERVICE_PATH = re.compile(r" /\S*?(?=:?(?: |\Z))")
_SERVICE_ACTIONS = ("call", "action")
# A shorter key, found alone in a text, is more likely an ordinary word or number.
_SHORTEST_BARE_KEY = 4


class Pseudonyms:
    def __init__(
        self,
        database: Database,
        release: Callable[[], Release],
        loaded_rows: Callable[[], Iterable[InstanceRow]],
    ) -> None:
        self._database = database
        self._release = release
        self._loaded_rows = loaded_rows
        self._thread = threading.current_thread()

    def alias(self, name: str, instance_id: str = "") -> str:
        """Return the name with the id in place of a user's key, and any other name unchanged."""
        tenant, agent, key = split(name)
        if not self._is_personal(name) or re.fullmatch(_COPY_KEY, key):
            return name
        found = instance_id or self._ids(tenant, agent, [key]).get(key, UNKNOWN_USER)
        return instance_name(tenant, agent, found)

    def conceal(self, text: str, about: str = "", instance_id: str = "") -> str:
        """Replace each name in the text by its alias, and the bare key of `about` by its id."""
        alias = self.alias(about, instance_id)
        (tenant, _, key), stand_in = split(about), split(alias)[2]
        spellings = {key, one_line(key), repr(key)[1:-1], quote(key, safe="")}
        if alias == about or not any(spelling in text for spelling in spellings):
            return self._conceal_names(text)
        keys = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
        # Its agent may have had another name.
        name = rf"({re.escape(tenant)}/[^/\s]+/)(?:{keys}){_NAME_END.pattern}"
        text = self._conceal_names(re.sub(name, lambda found: found[1] + stand_in, text))
        if len(key) >= _SHORTEST_BARE_KEY:
            text = re.sub(rf"(?<!\w)(?:{keys})(?!\w)", stand_in, text)
        return text

    def anonymous(self, event: AuditEvent) -> AuditEvent:
        """Return the event without its user's key or a service's path, so that it may be kept."""
        detail = event.detail
        if event.action in _SERVICE_ACTIONS and self._is_personal(event.instance):
            detail = _SERVICE_PATH.sub("", detail)
        return msgspec.structs.replace(
            event,
            instance=self.alias(event.instance, event.instance_id),
            detail=self.conceal(detail, event.instance, event.instance_id),
        )

    def _is_personal(self, name: str) -> bool:
        """Whether the name may hold a user's key, as that of any unknown agent's instance may."""
        tenant, agent, key = split(name)
        is_ours = re.fullmatch(rf"[0-9]+|{_COPY_KEY}", key) and self._is_numbered(tenant, agent)
        return bool(key) and not is_ours

    def _is_numbered(self, tenant: str, name: str) -> bool:
        release = self._release()
        if agent := release.agents.get((tenant, name)):
            return not agent.config.per_user
        route = release.host.routes.get(f"{tenant}/{name}")
        return bool(route and not route.per_user)

    def _conceal_names(self, text: str) -> str:
        done, at = "", 0
        while found := _NAME_START.search(text, at):
            tenant, agent = found.groups()
            done, at = done + text[at : found.end()], found.end()
            if not self._is_agent(tenant, agent):
                continue
            rest = text[at : at + users.MAX_KEY_BYTES + 8]
            keys = [rest[: end.start()] for end in _NAME_END.finditer(rest, 1)]
            if keys and not self._is_personal(instance_name(tenant, agent, keys[0])):
                continue
            if ids := self._ids(tenant, agent, keys):
                key = max(ids, key=len)
                done += split(self.alias(instance_name(tenant, agent, key), ids[key]))[2]
                at += len(key)
            elif not _IMPERSONAL.match(rest):
                # A key can hold any character, so nothing tells where an unknown one ends.
                return done + UNKNOWN_USER
        return done + text[at:]

    def _is_agent(self, tenant: str, name: str) -> bool:
        release = self._release()
        is_declared = (tenant, name) in release.agents or f"{tenant}/{name}" in release.host.routes
        return is_declared or (tenant, name) in self._database.counts.of_agent

    def _ids(self, tenant: str, agent: str, keys: list[str]) -> dict[str, str]:
        """Only the scheduler's own thread may read the rows. To any other, every key is unknown."""
        if threading.current_thread() is not self._thread:
            return {}
        valid = (key for key in keys if not users.why_not_a_key(key))
        stored = (self._database.named(tenant, agent, key) for key in valid)
        rows = (*self._loaded_rows(), *filter(None, stored))
        of_agent = (row for row in rows if (row.tenant, row.agent) == (tenant, agent))
        return {row.key: row.id for row in of_agent if row.key in keys}


def split(name: str) -> tuple[str, str, str]:
    tenant, agent, key = split_name(name)
    return tenant, agent, key
