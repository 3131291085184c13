"""A fake guest: its supervisor, and an agent that remembers facts.

All of its state is in its memory pages and on its disk, so the scheduler must really save and
restore them. The agent writes each fact to both. After a cold start only the disk has the facts.
"""

import json
import os
from dataclasses import dataclass, field

from fleetspec.contract import guest, write_log
from fleetspec.contract.control import ExecResult, Nothing

PAGE = 4096
PAGES = 8  # Whatever the spec declares. Page 0 is the supervisor's, and the others hold facts.
_REVISION_1_CALLS = ("stop", "schedule", "callbacks", "acknowledge")


class GuestError(Exception):
    """The supervisor answers a call with this error."""


@dataclass
class Behaviour:
    """What every guest of a simulation does. Images go by their names in the spec."""

    revision: int = 2  # Of the supervisor in templates that are baked from here on.
    failing_hooks: set = field(default_factory=set)  # quiesce, after_restore or verify
    failing_images: set = field(default_factory=set)  # Their agent never listens.
    crashing_images: set = field(default_factory=set)  # Their agent exits on a disk with facts.
    unbootable_images: set = field(default_factory=set)  # Their kernel panics.
    has_callbacks: bool = False  # The agent registers `after_restore` with the SDK.
    hook_output: str = ""  # What a failing hook prints.
    due_times: list = field(default_factory=list)  # Those of schedules that reached a guest.
    environments: list = field(default_factory=list)  # Those that workspaces were given.
    replayed: list = field(default_factory=list)  # The facts that `replay` hooks were given.
    ignores_stop: bool = False
    reports_free_pages: bool = False  # The pages of an agent that has ended go back to the host.
    calls: list = field(default_factory=list)  # The names of the calls that all guests have had.


class Memory:
    """A private mapping of a memory file, which tracks its dirty pages."""

    def __init__(self, descriptor=None):
        self._descriptor = descriptor
        self._written = {}
        self.dirty = set()
        self.freed = set()

    def page(self, number):
        if number in self._written or self._descriptor is None:
            return self._written.get(number, bytes(PAGE))
        return os.pread(self._descriptor, PAGE, number * PAGE)

    def read(self, number):
        return _decode(self.page(number))

    def write(self, number, value):
        self._written[number] = b"" if value is None else json.dumps(value).encode()
        assert len(self._written[number]) <= PAGE, "the fake guest's memory is full"
        self._written[number] = self._written[number].ljust(PAGE, b"\0")
        self.dirty.add(number)
        self.freed.discard(number)

    def free(self, number):
        """Give a page back to the host. It becomes zeros, and is not marked dirty."""
        self._written[number] = bytes(PAGE)
        self.freed.add(number)


def _decode(content):
    return json.loads(content.rstrip(b"\0") or b"null")


class Guest:
    def __init__(self, kernel, behaviour, memory, disk, image):
        self._kernel, self._behaviour = kernel, behaviour
        self._memory, self._disk, self.image = memory, disk, image
        self.hung = False
        self.log_reply = None
        self.trouble = guest.Trouble()  # Set this to have the next sample report it.
        self.holds = 0  # Set this to keep the agent busy.
        self.calls = []  # The names of the calls that it has carried out.
        self._answers = {}  # By id, for the calls that were given one.
        self.state = memory.read(0) or {
            "revision": behaviour.revision,
            "generation": 0,
            "uptime": 1.0,
            "disk_mark": None,  # What it last wrote to its disk, once it has mounted that.
            "agent": False,
            "frozen": False,
            "owed": [],
            "hooks": [],  # Each hook that ran, with its reason.
            "reason": "start",
            "secrets": {},
            "agent_secrets": None,
            "exits": [],
            "log": "",
        }

    @property
    def serves(self):
        return self.state["agent"] and not self.state["frozen"]

    @property
    def has_log(self):
        return self.state.get("has_log", False)

    def flush(self):
        self._memory.write(0, self.state)

    def resume(self):
        """Return False if the disk has changed since this memory was saved."""
        if self.state["disk_mark"] is None:
            return True
        disk = self._read_disk()
        matches = disk["mark"] == self.state["disk_mark"]
        self._write_disk(disk["facts"])
        return matches

    def remember(self, fact):
        facts = self.facts_on_disk()
        page = 1 + len(facts) % (PAGES - 1)
        self._memory.write(page, [*(self._memory.read(page) or ()), fact])
        self._write_disk([*facts, fact])

    def facts_in_memory(self):
        return {fact for page in range(1, PAGES) for fact in self._memory.read(page) or ()}

    def facts_on_disk(self):
        return self._read_disk()["facts"]

    def log(self, line):
        self.state["log"] += f"{line}\n"

    def crash_agent(self, status, out_of_memory):
        """The supervisor starts the agent again at once."""
        self._forget()
        if self.state["revision"]:
            self.state["exits"].append({"status": status, "out_of_memory": out_of_memory})
            self.state["owed"] = [
                *(step for step in self.state["owed"] if step != "verify"),
                "verify",
            ]
        self.log(f"fleetspec: the agent ended with status {status}; starting the agent again")

    def answer(self, name, generation, args, call_id=""):
        if not call_id:
            return self._carry_out(name, generation, args)
        if call_id not in self._answers:
            self._answers[call_id] = self._carry_out(name, generation, args)
        return self._answers[call_id]

    def _carry_out(self, name, generation, args):
        if name in _REVISION_1_CALLS and not self.state["revision"]:
            raise GuestError(f"unknown call {name}")
        self.calls.append(name)
        self._behaviour.calls.append(name)
        if name == "handover":
            return self._handover(generation, args)
        return getattr(self, f"_{name}")(args)

    def _handover(self, generation, args):
        state = self.state
        secrets = {name: value.hex() for name, value in args.secrets.items()}
        if generation > state["generation"]:
            state.update(generation=generation, reason=args.reason)
            state["owed"] = ["after_restore", "verify"]
            if args.reason not in ("wake", "schedule"):
                state.update(must_replay=self.has_log, unanswered=None)
        elif secrets != state["secrets"] and state["revision"]:
            state.update(reason="secrets", owed=["after_restore", "verify"])
        state["secrets"] = secrets
        return self._clock(args)

    def _clock(self, _):
        self.state["uptime"] += 0.01
        return guest.Uptime(monotonic=self.state["uptime"])

    def _rehearse(self, _):
        return Nothing()

    def _prepare(self, args):
        if self.state["disk_mark"] is None:
            if write_log.VARIABLE in args.boot.env:
                self.state.update(has_log=True, must_replay=True, log_index=None)
            self._write_disk(self.facts_on_disk())
        return Nothing()

    def _release(self, args):
        state = self.state
        state["frozen"] = False
        if not state["agent"] and state["disk_mark"] is not None:
            state.update(agent=True, owed=["verify"], agent_secrets=None)
        rereads = args.hooks.after_restore or self._behaviour.has_callbacks
        if state["generation"] and (rereads or state["agent_secrets"] is None):
            state["agent_secrets"] = state["secrets"]
        failure, looping = None, {}
        if self.image in self._behaviour.failing_images:
            failure = "port 8080 does not answer"
        if self.image in self._behaviour.crashing_images and self.facts_on_disk():
            self.log("cannot read the facts\nfleetspec: the agent ended with status 3")
            trouble = guest.Trouble(failed_starts=(guest.Exit(status=3),) * 2)
            failure = "nothing listens on port 8080"
            looping = {"crash_looping": True, "trouble": trouble}
        while state["owed"] and not failure:
            failure = self._hook(state["owed"][0], getattr(args.hooks, state["owed"][0]))
            if not failure:
                del state["owed"][0]
        if not state["revision"]:
            return guest.Released(failure=failure)
        held, given = state["agent_secrets"], state["secrets"]
        stale = [] if held is None else [n for n in held | given if held.get(n) != given.get(n)]
        return guest.Released(
            failure=failure,
            revision=state["revision"],
            exits=tuple(guest.Exit(**fields) for fields in state["exits"]),
            repeats_exits=True,
            stale=tuple(stale),
            **looping,
        )

    def _acknowledge(self, _):
        self.state["exits"] = []
        return Nothing()

    def _activity(self, _):
        now = self._kernel.wall_time()
        trouble, self.trouble = self.trouble, guest.Trouble(disk_full=self.trouble.disk_full)
        log = self._take_log()
        return guest.Activity(cpu_seconds=0, holds=self.holds, now=now, log=log, trouble=trouble)

    def _exec(self, args):
        """It knows `echo`, `true` and the scripts for old supervisors. Anything else fails."""
        if "kill -15" in args.command[-1]:
            return ExecResult(status=int(not self._stop(None).in_time), stdout=b"", stderr=b"")
        if "/callbacks/" in args.command[-1]:
            return ExecResult(status=int(not self._behaviour.has_callbacks), stdout=b"", stderr=b"")
        program, *words = args.command
        output = f"{' '.join(words)}\n".encode() if program == "echo" else b""
        return ExecResult(status=int(program not in ("echo", "true")), stdout=output, stderr=b"")

    def _freeze(self, args):
        quiesces = bool(args.quiesce) and not args.abruptly and self.serves
        failure = self._hook("quiesce", args.quiesce) if quiesces else None
        if quiesces:
            self.state["owed"] = ["after_restore", "verify"]
        self.state["frozen"] = True
        return guest.Frozen(
            quiesced=quiesces and not failure,
            failure=failure,
            monotonic=self.state["uptime"],
            log=self._take_log(),
            log_index=self.state.get("log_index"),
        )

    def _log_reply(self, reply):
        self.log_reply = reply
        return Nothing()

    def _stop(self, _):
        self._forget()
        self.state["agent"] = False
        return guest.Stopped(in_time=not self._behaviour.ignores_stop)

    def _schedule(self, args):
        self.state["reason"] = "schedule"
        self._behaviour.due_times.append(args.due)
        return guest.Scheduled(failure=self._hook("after_restore", args.command))

    def _callbacks(self, _):
        return guest.Callbacks(after_restore=self._behaviour.has_callbacks)

    def _environment(self, args):
        self._behaviour.environments.append(args.env)
        return Nothing()

    def _usage(self, _):
        return guest.Usage(**dict.fromkeys(guest.Usage.__struct_fields__, 1))

    def _tree(self, args):
        trees = self.state.setdefault("trees", {})
        if args.last:
            trees[args.name] = args.commit
        return guest.TreeState(has=trees.get(args.name) == args.commit)

    def _survey(self, _):
        """Each fact is a file. The page after the only one is empty."""
        facts = self.facts_on_disk() if self.calls.count("survey") == 1 else ()
        return guest.Files(files={f"/data/{fact}": "file" for fact in facts})

    def _hook(self, name, command):
        if command:
            self.state["hooks"] = [*self.state["hooks"][-20:], f"{name} {self.state['reason']}"]
            if name in self._behaviour.failing_hooks:
                return f"the {name} hook ended with status 1: {self._behaviour.hook_output}"
        return None

    def _forget(self):
        if self.has_log:
            self.state.update(must_replay=True, log_index=None, unanswered=None)
        for page in range(1, PAGES):
            if self._behaviour.reports_free_pages:
                self._memory.free(page)
            else:
                self._memory.write(page, None)

    def _take_log(self):
        log, self.state["log"] = self.state["log"], ""
        return log

    def _read_disk(self):
        return _decode(os.pread(self._disk, PAGES * PAGE, 0)) or {"mark": None, "facts": []}

    def _write_disk(self, facts):
        mark = self.state["disk_mark"] = os.urandom(8).hex()
        os.pwrite(self._disk, json.dumps({"mark": mark, "facts": facts}).encode(), 0)
        os.utime(self._disk, (self._kernel.wall_time(),) * 2)
