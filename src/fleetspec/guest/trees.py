"""Directories that the host delivers, such as prompts. They are in memory, and go back with it."""

import binascii
import io
import os
import shutil

from fleetspec.guest.channel import Message
from fleetspec.guest.filesystem import SHARED

_arriving = bytearray()


def receive(args: Message) -> Message:
    """Take one piece of a tar.gz. With the last, SHARED/NAME changes to the new tree at once."""
    link, version = SHARED / args["name"], f".{args['name']}-{args['commit']}"
    earlier = os.readlink(link) if link.is_symlink() else None
    if earlier == version:
        return {"has": True}
    _arriving[args["offset"] :] = binascii.a2b_base64(args["piece"])
    if not args["last"]:
        return {"has": False}

    import tarfile  # here, so that an agent without prompts does not carry it in its memory

    shutil.rmtree(SHARED / version, ignore_errors=True)
    (SHARED / version).mkdir()
    with tarfile.open(fileobj=io.BytesIO(_arriving)) as archive:
        archive.extractall(SHARED / version, filter="data")
    _arriving.clear()
    following = SHARED / f"{version}.link"
    following.symlink_to(version)
    following.replace(link)
    if earlier:
        shutil.rmtree(SHARED / earlier, ignore_errors=True)
    return {"has": True}
