"""Receives directories from the host, such as prompts. They are kept in the guest's RAM."""

import binascii
import io
import os
import shutil

from fleetspec.guest.channel import Message
from fleetspec.guest.filesystem import SHARED

_received = bytearray()


def receive(args: Message) -> Message:
    """Store one piece of a tar.gz. After the last, point SHARED/NAME at the new tree."""
    link, version = SHARED / args["name"], f".{args['name']}-{args['commit']}"
    earlier = os.readlink(link) if link.is_symlink() else None
    if earlier == version:
        return {"has": True}
    _received[args["offset"] :] = binascii.a2b_base64(args["piece"])
    if not args["last"]:
        return {"has": False}

    import tarfile  # imported late to save memory in agents without prompts

    shutil.rmtree(SHARED / version, ignore_errors=True)
    (SHARED / version).mkdir()
    with tarfile.open(fileobj=io.BytesIO(_received)) as archive:
        archive.extractall(SHARED / version, filter="data")
    _received.clear()
    following = SHARED / f"{version}.link"
    following.symlink_to(version)
    following.replace(link)
    if earlier:
        shutil.rmtree(SHARED / earlier, ignore_errors=True)
    return {"has": True}
