"""The real survey of a Site's hosts, with local commands in place of SSH."""

import copy
import json
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from msgspec.structs import replace as changed

from fleetspec import spec
from fleetspec.cli import plan_report, rollouts
from fleetspec.contract import control, layout
from fleetspec.engine import scripts
from fleetspec.images import pins
from fleetspec.planning import observed, preflight, survey
from fleetspec.planning.intent import Intent
from fleetspec.rollout.target import Target
from tests.unit.test_rollout_planning import FIT


def run(argv, stdin=b"", timeout=60):
    done = subprocess.run(argv, input=stdin, capture_output=True, timeout=timeout)
    return SimpleNamespace(status=done.returncode, stdout=done.stdout, stderr=done.stderr)


class LocalTarget(Target):
    connector = SimpleNamespace(connection=SimpleNamespace(run=run))
    site = None

    def run(self, argv, stdin=b""):
        done = run(argv, stdin)
        assert done.status == 0, done.stderr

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
        host, desired = intent.fleet.hosts[name], intent.desired[name]
        target = targets[name] = LocalTarget(intent.fleet, host, desired, None, None, {})
        target.site = site

    def examine(target, _artifacts):
        target.observed = _observe(site, target.name, stopped)
        target.observed_at, target.storage_id = time.monotonic(), target.observed.storage.id

    with (
        mock.patch.dict("os.environ", site.secrets),
        mock.patch.object(survey, "_examine", examine),
        mock.patch.object(preflight, "problems", return_value=[]),
    ):
        found = survey.Survey(intent, targets, intent.secrets(required=False), False, **options)
        found.look()
    return found


def text_of(found):
    return plan_report.plan_text(rollouts._document(found))


def permit(found, *allow_destroy, earlier=None):
    """Raises if `apply` would refuse."""
    rollouts._check_named(found.targets, allow_destroy)
    rollouts._check_permitted(found.targets, earlier, False, allow_destroy)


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
