"""The parts of the fleet. A test names those that it uses in `pytest.mark.needs`.

Each module's `declare` adds its images and agents, and puts the servers that they need on `stack`.
Every image costs the first apply about 40 s, so a host gets only what its selected tests need.
"""

import importlib
import os

from tests.support import lab_ingress
from tests.support.lab_host import TOKEN

WEBHOOK_PORT = 9099
SECRETS = {"API_TOKEN": {"file": "secrets/token"}}
# Alerts go to /run/alerts. An undelivered one would be a problem in every later test's `status`.
_RECEIVER = rf"""
cat > /usr/local/bin/alerts << 'END'
#!/bin/sh
while read -r name value && [ -n "$value" ]; do
    [ "$name" != Content-Length: ] || length=${{value%?}}
done
printf '%s\n' "$(head -c "$length")" >> /run/alerts
printf 'HTTP/1.0 204 No Content\r\n\r\n'
END
chmod +x /usr/local/bin/alerts
cd /etc/systemd/system
printf '[Socket]\nListenStream=127.0.0.1:{WEBHOOK_PORT}\nAccept=yes\n' > alerts.socket
printf '[Service]\nExecStart=/usr/local/bin/alerts\nStandardInput=socket\n' > alerts@.service
mkdir -p sockets.target.wants && ln -sf ../alerts.socket sockets.target.wants/
systemctl start alerts.socket
"""


def declare_all(lab, stack, names):
    lab.ssh(lab.hosts[0], "sh -e", input=_RECEIVER)
    secrets = lab.directory / "secrets"
    (secrets / "token").write_text(TOKEN)
    (secrets / "webhook").write_text(f"http://127.0.0.1:{WEBHOOK_PORT}/hook")
    if not (secrets / "other").exists():
        (secrets / "other").write_text(os.urandom(32).hex())
    with lab.edit() as fleet:
        fleet["storage"] = {"overcommit": 1000}
        rents = {"vcpu_hour": 0.04, "memory_gib_hour": 0, "storage_gib_month": 0.08}
        fleet["prices"] = {**rents, "host_month": 100}
        fleet["alerts"] = {"webhook": {"file": "secrets/webhook"}}
        fleet["suspend_policies"] = {"manual": {"idle_after": "1h", "wake_timeout": "60s"}}
        fleet["tenants"]["demo"]["agents"] = {}
        fleet["tenants"]["other"] = {"key": {"file": "secrets/other"}, "agents": {}}
        lab_ingress.declare(lab, fleet)
        for name in sorted(names):
            importlib.import_module(f"{__name__}.{name}").declare(lab, fleet, stack)
