"""The settings of the instance, and the user and directory for which a request is carried out."""

import ctypes
import json
import os
from dataclasses import dataclass
from pathlib import Path

from fleetspec.guest import image
from fleetspec.guest.image import User
from fleetspec.guest.workspace.errors import Refusal
from fleetspec.guest.workspace.frames import Message
from fleetspec.guest.workspace.launcher import SETTINGS

_SETGROUPS = 116  # on x86-64. The C library's function would change every thread.

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Context:
    user: User
    directory: str  # where relative paths start
    env: dict[str, str]
    is_guarded: bool  # A change must first pass the agent's risk policy.

    def path(self, given: str) -> str:
        if given == "~" or given.startswith("~/"):
            given = self.user.home + given[1:]
        return str(Path(self.directory, given))


def read_settings(directory: int) -> Message:
    with open(os.open(SETTINGS, os.O_RDONLY, dir_fd=directory), "rb") as file:
        settings: Message = json.load(file)
    return settings


def of(request: Message, settings: Message) -> Context:
    """Take the first of the request's `users` that exists. An empty name is the agent's own."""
    is_guarded = bool(request.get("guarded")) and "FLEETSPEC_GATEWAY_URL" in settings["env"]
    for name in request.get("users") or [""]:
        if not name:
            uid, gid, groups, home = settings["user"]
            own = User(uid, gid, tuple(groups), home)
            return Context(own, settings["workdir"], settings["env"], is_guarded)
        try:
            user = image.find_user(name, Path("/"))
        except ValueError:
            continue
        env = {**settings["env"], "HOME": user.home, "USER": name, "LOGNAME": name}
        return Context(user, user.home if os.path.isdir(user.home) else "/", env, is_guarded)
    raise Refusal("invalid", f"the instance has no user {name!r}; add it to the image")


def act_as(user: User) -> None:
    """Give this thread alone a user's access to files."""
    groups = (ctypes.c_uint * len(user.groups))(*user.groups)
    _libc.syscall(ctypes.c_long(_SETGROUPS), ctypes.c_long(len(groups)), groups)
    _libc.setfsgid(user.gid)
    _libc.setfsuid(user.uid)
