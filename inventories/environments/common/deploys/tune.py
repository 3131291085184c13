"""Bounds the journal, and restarts journald only if that changes its settings."""

from io import StringIO

from pyinfra import host
from pyinfra.operations import files, systemd

settings = files.put(
    name="bound the journal",
    src=StringIO(f"[Journal]\nSystemMaxUse={host.data.get('journal_size', '1G')}\n"),
    dest="/etc/systemd/journald.conf.d/size.conf",
    mode="644",
)
systemd.service(service="systemd-journald", restarted=True, _if=settings.did_change)
