"""The real survey of a Site's hosts, with local commands in place of SSH."""

import copy
import hashlib
import json
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from msgspec.structs import replace as changed

from fleetspec import spec
from fleetspec.cli import plan_report
from fleetspec.contract import control, layout
from fleetspec.engine import scripts
from fleetspec.images import pins
from fleetspec.placement import lockfile
from fleetspec.placement.lock import Lock
from fleetspec.planning import observed, permission, preflight, storage_files, survey
from fleetspec.planning.intent import Intent
from fleetspec.rollout.target import Target
from tests.support.plans import FIT

OLD_KEY, NEW_KEY = (hashlib.sha256(name).hexdigest() for name in (b"old", b"new"))


def clerk(site):
    return site.spec["tenants"]["sales"]["agents"]["clerk"]


def with_lock(site):
    (path := site.root / "fleet.yaml").write_text(json.dumps(site.spec))
    fleet = spec.load(path)
    lockfile.write_lock(fleet, Lock(fleet.name, {}, site.placement))
    return site


def run(argv, stdin=b"", timeout=60):
    done = subprocess.run(argv, input=stdin, capture_output=True, timeout=timeout)
    return SimpleNamespace(status=done.returncode, stdout=done.stdout, stderr=done.stderr)


def change(argv, stdin=b""):
    done = run(argv, stdin)
    assert done.status == 0, done.stderr


def write_storage_files(target):
    for name, content in storage_files.wanted(target):
        path, size = target.host.storage.path, str(len(content))
        change(scripts.script("storage", "put", path, name, size), content)


class LocalTarget(Target):
    site = None

    def scheduler(self):
        return self.site.connect(self.name)


def storage_of(site, name):
    return site.root / f"{name}-storage"


def look(site, *, stopped=False, locked=False, **options):
    """Plan the site's spec, with the fleet.lock beside it. `stopped` hides the schedulers."""
    document = copy.deepcopy(site.spec)
    for name, host in document["hosts"].items():
        host["storage"]["path"] = str(storage_of(site, name))
    (path := site.root / "fleet.yaml").write_text(json.dumps(document))
    with (
        mock.patch.object(layout, "MAX_SOCKET_PATH", 4096),  # no VM starts here
        mock.patch.object(pins, "resolve", pins.held),  # and no mirror is asked
    ):
        intent, targets = Intent.of(spec.load(path), (), locked=locked), {}
    for name in intent.host_names:
        target = targets[name] = LocalTarget(intent, name, SimpleNamespace(change=change))
        target.site, target.observed = site, _observe(site, name, stopped)
        target.observed_at = time.monotonic()
    with (
        mock.patch.dict("os.environ", site.secrets),
        mock.patch.object(preflight, "problems", return_value=[]),
    ):
        found = survey.Survey(intent, targets, intent.secrets(required=False), False, **options)
        plan = found.planner()
        for target in targets.values():
            plan(target, run)
    return found


def text_of(found):
    return plan_report.plan_text(found.document())


def permit(found, *allow_destroy, earlier=None):
    """Raises if `apply` would refuse."""
    permission.check_named(found.targets, allow_destroy)
    permission.check_permitted(found.targets, earlier, False, allow_destroy)


def _observe(site, name, stopped):
    storage = str(storage_of(site, name))
    shell, flag, source, *arguments = scripts.script("observe", storage)
    functions = source.partition("\nexec 2>/dev/null\n")[0]
    only_storage = f'{functions}\ncontents; say now "$EPOCHREALTIME"; say end yes'
    lines = run([shell, flag, only_storage, *arguments]).stdout.decode().splitlines()
    found = replace(observed.parse(lines), machine=FIT, packages=frozenset(layout.PACKAGES))
    if name not in site.schedulers:
        return found
    release = site.schedulers[name].host.registry.as_applied
    return replace(
        found,
        release="releases/any",
        confirmed=True,
        config=changed(release.host, storage=storage),
        agents=tuple(agent.config for agent in release.agents.values()),
        health=None if stopped else site.call(name, control.HEALTH),
        instances=None if stopped else site.call(name, control.INSTANCES),
    )
