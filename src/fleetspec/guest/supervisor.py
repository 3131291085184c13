"""Carries out the scheduler's calls inside the VM. contract/guest.py describes them."""

import binascii
import dataclasses
import functools
import gc
import json
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from fleetspec.guest import (
    connections,
    cooperation,
    filesystem,
    identity,
    image,
    processes,
    readiness,
    rehearsal,
    survey,
    thrashing,
    trees,
    trimming,
    usage,
)
from fleetspec.guest.channel import Channel, Message
from fleetspec.guest.crash_reports import CrashReports
from fleetspec.guest.filesystem import SHARED
from fleetspec.guest.log import Log
from fleetspec.guest.main_process import MainProcess
from fleetspec.guest.secret_files import Secrets
from fleetspec.guest.workspace import launcher
from fleetspec.guest.write_log import WriteLog

HOOK_SECONDS = 60
REVISION = 2

_ADDRESS = os.environ.get("fs_address", "")  # noqa: SIM112 (from the kernel's command line)
_HOST_ADDRESS = os.environ.get("fs_gateway", "")  # noqa: SIM112
_HOLDS = SHARED / "holds"
_CALLBACKS = SHARED / "callbacks"
_GENERATORS = SHARED / "generators"
_SECRETS = SHARED / "secrets"


class Supervisor:
    def __init__(self) -> None:
        self._generation = 0
        self._boot: Message | None = None
        self._declared: image.Program | None = None
        self._agent: MainProcess | None = None
        self._log = Log()
        self._values: dict[str, str] = {}
        self._secrets, self._crashes = Secrets(_SECRETS), CrashReports()
        self._pending_steps: list[str] = []  # these must pass before the agent is coherent
        self._was_ready = False
        self._port: int | None = None  # on which the agent was last found ready
        self._last_due_time = 0.0
        self._open_calls = 0
        self._trimmer = trimming.Trimmer(filesystem.DISK)
        self._write_log: WriteLog | None = None
        self._state_lock = threading.Lock()
        self._workspace_env: dict[str, str] | None = None  # None until it is read from the disk
        self._lineage = 0  # the generation of the last restore, at which output went back
        self.workspace = launcher.Launcher(self._workspace_settings, self._workspace_neighbour)
        self._operations: dict[str, Callable[..., Any]] = {
            "clock": self.clock,
            "rehearse": lambda args: rehearsal.rehearse(args, _ADDRESS),
            "prepare": self.prepare,
            "release": self.release,
            "acknowledge": self.acknowledge,
            "activity": self.activity,
            "exec": self.exec,
            "freeze": self.freeze,
            "trimmed": self.trimmed,
            "stop": self.stop,
            "schedule": self.schedule,
            "callbacks": self.callbacks,
            "environment": self.environment,
            "usage": usage.Meter().sample,
            "tree": trees.receive,
            "survey": survey.Survey().next_page,
        }
        self.channel = Channel(self.carry_out, self.is_slow, self._crashes.needs_attention)

    def carry_out(self, call: Message) -> Any:
        generation, operation = call["generation"], call["op"]
        if generation < self._generation:
            raise ValueError(f"generation {generation} is older than {self._generation}")
        if operation == "handover":
            return self.handover(generation, call["args"])
        if generation > self._generation:
            raise ValueError(f"generation {generation} was not handed over")
        return self._operations[operation](call["args"])

    def is_slow(self, call: Message) -> bool:
        """Whether a call needs its own thread. Starting one would dominate a plain wake's time."""
        if call["op"] != "release":
            return call["op"] in ("prepare", "exec", "freeze", "stop", "schedule", "callbacks")
        has_hooks = any(call["args"]["hooks"].values()) or bool(os.listdir(_CALLBACKS))
        may_wait = (
            self._agent is None or "ready" in self._pending_steps or bool(self._crashes.exits)
        )
        may_wait = may_wait or "replay" in self._pending_steps
        return has_hooks or may_wait or self._state_lock.locked()

    def handover(self, generation: int, args: Message) -> Message:
        clocks = self.clock(args)
        self._trimmer.release()
        identity.reseed(binascii.a2b_base64(args["entropy"]))
        values = {"instance": args["instance"], "instance_id": args["instance_id"]}
        if values != self._values:
            identity.publish(values)
            self._values = values
        secrets = {name: binascii.a2b_base64(value) for name, value in args["secrets"].items()}
        if generation == self._generation and self._secrets.differ_from(secrets):
            # An agent that is awake reads its secrets again only if `after_restore` runs.
            if "verify" not in self._pending_steps:  # otherwise the earlier reason is pending
                identity.publish({"reason": "secrets"})
            self._queue_after_restore()
        self._secrets.publish(secrets)
        if not self._generation:
            self._secrets.note_read()  # a warm agent had none until now
        if generation > self._generation:
            reason = args["reason"]
            if self._write_log and reason in ("restore", "fork", "drill"):
                self._write_log.interrupt(is_new_process=False)
            self._generation = generation
            identity.publish(
                {"restore_token": args["token"], "reason": reason, "generation": str(generation)}
            )
            owed = ["ready", "replay"] if "replay" in self._pending_steps else []
            self._pending_steps = ["after_restore", *owed, "verify"]
            cooperation.renew_work(_HOLDS)
            if reason in ("restore", "fork", "drill"):
                connections.reset_outside(processes.members())
                self._lineage = generation
            if reason != "wake":
                self._pending_steps = ["reseed", "after_restore", *self._start_steps]
        self.workspace.refresh()
        return clocks

    def clock(self, args: Message) -> Message:
        identity.set_clock(args["now"])
        return {"monotonic": time.monotonic()}

    def prepare(self, args: Message) -> Message:
        with self._state_lock:
            if self._boot is None:
                program = image.program(args["boot"])
                filesystem.mount_root(
                    args["boot"]["image"], args["persist"], program, self._log.note
                )
                self._trimmer.start()
                identity.point_at_resolver()
                self._boot, self._declared = args["boot"], program
                self._crashes.take_kills()  # Those before the agent's start are not its own.
                self._secrets.give_to(program.user)
                if "FLEETSPEC_GATEWAY_URL" in args["boot"]["env"]:
                    self._start_gateway_proxy()
                if "FLEETSPEC_WRITE_LOG" in args["boot"]["env"]:
                    self._start_write_log()
            if args["identity"]:
                identity.assume(args["identity"])
        return {}

    def release(self, args: Message) -> Message:
        with self._state_lock:
            self._trimmer.release()  # A freeze that the host gave up on may have ended late.
            self._thaw()
            if self._agent is None and self._boot is not None:
                reports = (self._log, self._record_exit, self._record_recovery)
                self._agent = MainProcess(
                    self._program_to_start, *reports, may_end=self._is_portless
                )
                self._pending_steps = self._start_steps if self._generation else ["ready"]
            if has_exited := self._crashes.report_exits():
                earlier = [step for step in self._pending_steps if step not in self._start_steps]
                self._pending_steps = [*earlier, *self._start_steps]
            stale = self._stale_credentials(args["hooks"])
            # Skip the health checks if credentials are stale, since they might never pass.
            failure = self._run_pending_steps(args, checks_health=not stale)
            is_looping = self._agent is not None and self._agent.is_crash_looping
            return {
                "failure": failure,
                "revision": REVISION,
                "exits": self._crashes.unacknowledged,
                "repeats_exits": True,
                "stale": stale,
                "port": None if args.get("fixed_port") else self._port,
                "crash_looping": is_looping and self._pending_steps[:1] == ["ready"],
                "trouble": self._trouble() if failure or has_exited else None,
            }

    def acknowledge(self, args: Message) -> Message:
        self._crashes.unacknowledged = []
        return {}

    def stop(self, args: Message) -> Message:
        """End the agent as a container runtime would. A later `release` starts it again."""
        with self._state_lock:
            agent, self._agent, self._was_ready = self._agent, None, False
            self._thaw()
            in_time = agent is None or agent.stop(self._program().stop_signal, args["seconds"])
            if self._write_log:
                self._write_log.interrupt(is_new_process=True)
        return {"in_time": in_time}

    def schedule(self, args: Message) -> Message:
        """Run `after_restore` for a due time, unless it has already run for that one."""
        with self._state_lock:
            if args["due"] <= self._last_due_time:
                return {}
            self._last_due_time = args["due"]
            identity.publish({"reason": "schedule"})
            return {"failure": self._run_hook("after_restore", args["command"])}

    def callbacks(self, args: Message) -> Message:
        return {"after_restore": cooperation.has_after_restore(_CALLBACKS, HOOK_SECONDS)}

    def environment(self, args: Message) -> Message:
        """Keep variables for the workspace's commands on the disk, where no manifest shows them."""
        earlier = json.loads(filesystem.recorded("environment") or "{}")
        filesystem.record("environment", json.dumps(earlier | args["env"]))
        self._workspace_env = None
        self.workspace.refresh()
        return {}

    def activity(self, args: Message) -> Message:
        appends = bool(self._write_log and self._write_log.is_busy)
        return {
            "cpu_seconds": processes.cpu_seconds(),
            "holds": cooperation.count_holds(_HOLDS) + self.workspace.holds() + appends,
            "work": cooperation.count_holds(_HOLDS, work=True),
            "calls": self._open_calls,
            "now": time.time(),
            "trouble": self._trouble(),
            "log": self._log.take(),
        }

    def exec(self, args: Message) -> Message:
        done = self._run(args["command"], args["timeout"])
        return {
            "status": done.status,
            "stdout": binascii.b2a_base64(done.stdout, newline=False).decode(),
            "stderr": binascii.b2a_base64(done.stderr, newline=False).decode(),
            "truncated": done.truncated,
            "timed_out": done.timed_out,
        }

    def freeze(self, args: Message) -> Message:
        with self._state_lock:
            command = args["quiesce"]
            quiesces = self._agent is not None and bool(command or os.listdir(_CALLBACKS))
            quiesces = quiesces and not args.get("abruptly")
            failure = None
            if quiesces:
                # If this VM resumes instead of sleeping, `after_restore` must end the quiesce.
                identity.publish({"reason": "resume"})
                self._queue_after_restore()
                failure = self._run_hook("quiesce", command)
            processes.freeze()
            log_index = self._write_log.freeze() if self._write_log else None
            cooperation.forget_ended(_GENERATORS, processes.own_ids)
            os.sync()
            unused = self._trimmer.hold_unused() if args.get("trim") else []
        return {
            "unused": unused,
            "log_index": log_index,
            "quiesced": quiesces and failure is None,
            "failure": failure,
            "monotonic": time.monotonic(),
            "log": self._log.take(),
        }

    def trimmed(self, args: Message) -> Message:
        self._trimmer.finish()
        return {}

    @property
    def _start_steps(self) -> list[str]:
        """The steps that follow a start of the agent's process, or a restore of it."""
        return ["ready", "replay", "verify"] if self._write_log else ["ready", "verify"]

    def _thaw(self) -> None:
        processes.thaw()
        if self._write_log:
            self._write_log.thaw()

    def _start_write_log(self) -> None:
        def send(request: Message) -> None:
            self.channel.tell("log", self._generation, request)

        self._write_log = WriteLog(SHARED, send)
        self._operations["log_reply"] = self._write_log.receive

    def _apply_entries(self, command: list[str] | None) -> str | None:
        if command or cooperation.awaits_replay(_CALLBACKS, HOOK_SECONDS):
            return self._run_hook("replay", command)
        return "its write log has entries to replay; give it a `replay` hook or callback"

    def _queue_after_restore(self) -> None:
        if "after_restore" not in self._pending_steps:
            self._pending_steps = ["after_restore", *self._pending_steps]

    def _run_pending_steps(self, args: Message, *, checks_health: bool) -> str | None:
        """Run the pending steps in order. Stop at the first failure, and return its message."""
        while self._pending_steps:
            step = self._pending_steps[0]
            if step == "ready":
                failure = self._await_ready(args, checks_health)
            elif step == "replay" and self._write_log:
                command = args["hooks"].get(step)
                failure = self._write_log.replay(functools.partial(self._apply_entries, command))
            elif step == "reseed":
                failure = cooperation.reseed(_GENERATORS, HOOK_SECONDS)
            else:
                failure = self._run_hook(step, args["hooks"].get(step))
            if failure:
                return failure
            self._pending_steps = self._pending_steps[1:]
        return None

    def _stale_credentials(self, hooks: Message) -> list[str]:
        """Name the changed credentials, unless the agent has an `after_restore` to reread them."""
        unread = self._secrets.unread()
        if not unread or (self._is_portless and not (self._agent and self._agent.pid)):
            return []
        if hooks.get("after_restore") or cooperation.has_after_restore(_CALLBACKS, HOOK_SECONDS):
            self._secrets.note_read()
            return []
        return unread

    def _record_exit(self, status: int, out_of_memory: bool) -> None:
        self._secrets.note_read()
        if self._write_log:
            self._write_log.interrupt(is_new_process=True)
        ending = {"status": status, "out_of_memory": out_of_memory}
        if self._was_ready:
            self._was_ready = False
            identity.publish({"reason": "start"})
            self._crashes.exits.append(ending)
            self.channel.announce()
        else:  # A failed start loses no state, so its report can wait.
            self._crashes.failed_starts.append(ending)

    def _record_recovery(self) -> None:
        self._crashes.has_recovered = not self._was_ready
        self.channel.announce()

    def _trouble(self) -> Message | None:
        return self._crashes.take_trouble() if self._boot else None

    def _program_to_start(self) -> image.Program:
        self._secrets.note_read()
        return self._program()

    def _program(self) -> image.Program:
        if self._declared is None:
            raise ValueError("the agent's disk is not mounted")
        env = {f"FLEETSPEC_{name.upper()}": value for name, value in self._values.items()}
        env.update({name: os.fsdecode(value) for name, value in self._secrets.values.items()})
        # A value with a NUL cannot be in an environment; it is still in its file.
        return image.with_environment(
            self._declared, {k: v for k, v in env.items() if "\0" not in v}
        )

    @property
    def _is_portless(self) -> bool:
        return self._boot is not None and self._boot["port"] == image.NO_PORT

    def _workspace_settings(self) -> Message:
        program = self._program()
        if self._workspace_env is None:
            self._workspace_env = json.loads(filesystem.recorded("environment") or "{}")
        return {
            "env": program.env | self._workspace_env,
            "user": dataclasses.astuple(program.user),
            "workdir": program.workdir,
            "lineage": str(self._lineage),
        }

    def _workspace_neighbour(self) -> int | None:
        """Commands must not end with a main process that may end."""
        return self._agent.pid if self._agent and not self._is_portless else None

    def _start_gateway_proxy(self) -> None:
        from fleetspec.guest import services  # imported late to save memory in other VMs

        def count(open_calls: int) -> None:
            self._open_calls = open_calls
            identity.publish({"open_calls": str(open_calls)})

        services.Door(lambda: (self._values.get("instance_id", ""), self._generation), count)

    def _run(self, command: list[str], timeout: float) -> processes.Finished:
        program, agent = dataclasses.replace(self._program(), command=command), self._agent
        return processes.run(program, timeout, agent.pid if agent else None)

    def _run_hook(self, hook: str, command: list[str] | None) -> str | None:
        if command:
            done = self._run(command, HOOK_SECONDS)
            self._log.add(done.stdout + done.stderr)
            if done.timed_out:
                return f"the {hook} hook ran for more than {HOOK_SECONDS} s"
            if done.status:
                return f"the {hook} hook ended with status {done.status}: {done.last_words}"
        return cooperation.call_back(_CALLBACKS, hook, HOOK_SECONDS)

    def _await_ready(self, args: Message, checks_health: bool) -> str | None:
        assert self._boot and self._agent and self._declared
        declared = self._boot["port"]
        ports = [declared] if args.get("fixed_port") else self._declared.ports(declared)
        health = args["health"] if checks_health else None
        check = self._declared.health_check if checks_health and not health else None
        probe = readiness.Probe(_ADDRESS, [] if self._is_portless else ports, health, check)
        port, failure = readiness.wait(probe, self._agent, self._run)
        if failure:
            return f"{failure}; its last output: {self._log.tail() or 'none'}"
        self._agent.note_ready()
        self._port, self._was_ready = port, True
        return None


def main() -> None:
    processes.protect_supervisor()
    thrashing.watch()
    for directory in (_HOLDS, _CALLBACKS, _GENERATORS):
        directory.mkdir(parents=True)
        directory.chmod(0o1777)
    # A collection writes to every object it visits, and each changed page must be saved.
    gc.freeze()
    supervisor = Supervisor()
    supervisor.workspace.listen(_ADDRESS, _HOST_ADDRESS)
    supervisor.channel.serve_forever()


if __name__ == "__main__":
    main()
