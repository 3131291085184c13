"""Takes users' data, and whatever may be a secret written in the clear, out of a bug report."""

import re
from collections import defaultdict
from collections.abc import Iterable

from fleetspec.contract import control, layout, users
from fleetspec.contract.wording import one_line
from fleetspec.spec import Fleet, printing
from fleetspec.spec.tree import Items, Map, Node

OMITTED = "[omitted]"
UNKNOWN_USER = "(user)"

# Under these keys of a spec, the author may write anything.
_FREE_TEXT = {
    *("args", "client_id", "data", "env", "keys", "members", "message", "parameters"),
    *("plain_headers", "run", "tests", "username", "vars", "when"),
}
_COMMANDS = {
    *("after_restore", "capture", "command", "erase", "fingerprint", "quiesce", "restore"),
    "verify",
}
_URL = re.compile(r"""\b([a-z][a-z0-9+.-]{0,15}://)([^\s/?#"'\\]*)([^\s"'\\]*)""")
_IN_JOURNAL = (
    # The details of a call or an action name its path, and those who decided on it.
    (re.compile(r"(: (?:call|action|announce) .*?: (?:ok|failed) in [\d.]+ s).*"), r"\1"),
    (re.compile(r"(: request .*? from )\S+(: \d{3} [\w-]+).*"), rf"\1{OMITTED}\2"),
    (re.compile(r"( was denied ).*"), rf"\1{OMITTED}"),
)
_NAME_START = re.compile(r"(?<![\w./-])([\w-]+/[\w-]+)/(?=.)", re.DOTALL)
_NAME_END = re.compile(r"""(?=[`'")]*[:;,.]?(?:\s|\Z))""")
_IMPERSONAL = re.compile(
    rf"(?:[0-9a-f]{{{layout.INSTANCE_ID_LENGTH}}}|\(user\)|(?:fork|drill|tryout)-[0-9a-f]{{8}})"
    + _NAME_END.pattern
)
_LONGEST_KEY = 4 * users.MAX_KEY_BYTES + 8  # as `repr` spells it, with what may follow
_KERNEL_WORDS = re.compile(
    r"Kernel panic|soft lockup|hard LOCKUP|detected stalls?|blocked for more than \d+ seconds"
    r"|Out of memory|general protection fault|unable to handle page fault|NULL pointer dereference"
    r"|invalid opcode|I/O error|EXT4-fs error|Attempted to kill init"
    r"|(?<![\w.])[a-z_][\w.]{0,60}\+0x[0-9a-f]{1,5}/0x[0-9a-f]{1,5}\b"
)


def spec_text(fleet: Fleet) -> str:
    """Return the resolved spec, without free text and without its commands' arguments."""
    root = _redacted(fleet.source.root, "")
    assert isinstance(root, Map)
    return printing.as_yaml(root)


def without_url_details(text: str) -> str:
    """Keep only each URL's scheme and server, because any other part may be a credential."""

    def shortened(url: re.Match[str]) -> str:
        scheme, server, rest = url.groups()
        if "@" in rest:  # A password may hold a slash.
            return scheme + OMITTED
        return scheme + server.rpartition("@")[2] + f"/{OMITTED}" * bool(rest.strip("/"))

    return _URL.sub(shortened, text)


def journal_text(journal: str) -> str:
    """Leave out callers' addresses, and what agents asked for."""
    for pattern, replacement in _IN_JOURNAL:
        journal = pattern.sub(replacement, journal)
    return journal


def console_evidence(log: str) -> list[str]:
    """Return the kernel's complaints and function names from each console in an agent's log.

    An agent can write to its console, so nothing else of it is safe.
    """
    consoles = re.findall(r"(?m)^fleetspec: .*? its console said: (.*)", log)
    return [" ".join(_KERNEL_WORDS.findall(each)) or "no known complaint" for each in consoles]


class Pseudonyms:
    """Names each per-user instance by its id, as the journal does."""

    def __init__(self, fleet: Fleet, instances: Iterable[control.InstanceInfo]) -> None:
        numbered = {agent.id for agent in fleet.agents() if not agent.per_user}
        self._ids: dict[str, dict[str, str]] = defaultdict(dict)
        self._ids.update({agent.id: {} for agent in fleet.agents() if agent.per_user})
        for info in instances:
            agent = f"{info.tenant}/{info.agent}"
            if info.key and not (agent in numbered and info.key.isdecimal()):
                spellings = (info.key, one_line(info.key), repr(info.key)[1:-1])
                self._ids[agent] |= dict.fromkeys(spellings, info.id or UNKNOWN_USER)
        self._numbered = numbered

    def conceal(self, text: str) -> str:
        return "\n".join(map(self._conceal_line, self._with_ids(text).split("\n")))

    def conceal_all(self, value: object) -> object:
        """Conceal each text in a value that consists of JSON's types."""
        if isinstance(value, dict):
            return {key: self.conceal_all(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.conceal_all, value))
        return self.conceal(value) if isinstance(value, str) else value

    def _with_ids(self, text: str) -> str:
        done, at = [], 0
        while found := _NAME_START.search(text, at):
            done.append(text[at : found.end()])
            at, ids = found.end(), self._ids.get(found[1], {})
            rest = text[at : at + _LONGEST_KEY]
            keys = (rest[: end.start()] for end in _NAME_END.finditer(rest, 1)) if ids else ()
            if key := max((key for key in keys if key in ids), key=len, default=""):
                done.append(ids[key])
                at += len(key)
        return "".join([*done, text[at:]])

    def _conceal_line(self, line: str) -> str:
        """A key can hold any character, so nothing tells where an unknown one ends."""
        for found in _NAME_START.finditer(line):
            is_personal = found[1] in self._ids and found[1] not in self._numbered
            if is_personal and not _IMPERSONAL.match(line, found.end()):
                return line[: found.end()] + UNKNOWN_USER
        return line


def _redacted(node: Node, key: str) -> Node:
    is_variable_name = key == "env" and isinstance(node, str)
    if key in _FREE_TEXT and not is_variable_name:
        return _names_alone(node) if key != "members" else OMITTED
    if key in _COMMANDS and not isinstance(node, Map):
        first = node[0] if isinstance(node, Items) and node else node
        program = re.match(r"[\w./-]*(?=\s|\Z)", first) if isinstance(first, str) else None
        return Items([program[0], OMITTED]) if program else node and OMITTED
    if isinstance(node, Map):
        copy = Map()
        copy.update((name, _redacted(each, name)) for name, each in node.items())
        return copy
    if isinstance(node, Items):
        return Items(_redacted(each, key) for each in node)
    return node and without_url_details(node).partition("?")[0]


def _names_alone(node: Node) -> Node:
    if isinstance(node, Map):
        copy = Map()
        copy.update((name, each and OMITTED) for name, each in node.items())
        return copy
    return node and OMITTED
