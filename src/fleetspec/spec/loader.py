"""Loads a Fleet from its files, or reports all of their problems."""

from collections.abc import Callable
from pathlib import Path

from fleetspec.contract.layout import ALERT_WEBHOOK_FILE
from fleetspec.spec.context import Context, frozen
from fleetspec.spec.conversion import by_name
from fleetspec.spec.deploys import check_unused, resolve_checks
from fleetspec.spec.feasibility import check_feasibility
from fleetspec.spec.fleet import Fleet
from fleetspec.spec.git import resolve_repositories
from fleetspec.spec.hosts import (
    resolve_firecracker,
    resolve_hosts,
    resolve_ingress,
    resolve_metrics,
    resolve_rollout,
)
from fleetspec.spec.images import resolve_images
from fleetspec.spec.model.document import Document
from fleetspec.spec.operators import resolve_operators
from fleetspec.spec.policies import resolve_policies
from fleetspec.spec.problems import SpecError
from fleetspec.spec.safety import check_safety
from fleetspec.spec.services import webhook_secrets
from fleetspec.spec.shape import Report, check_shape
from fleetspec.spec.source import read_source
from fleetspec.spec.tenants import TenantResolver


def load(
    path: Path | str, locate_input: Callable[[Path], Path] = Path, *, as_baseline: bool = False
) -> Fleet:
    """Read a fleet, touching no secret and no network. Raises SpecError or UsageError.

    `locate_input` may put another path in place of one that the spec names. A baseline is the
    older side of a diff. It may be unsafe or infeasible, so that its fix can be reviewed.
    """
    path = Path(path)
    source, problems = read_source(
        path, Document.model_fields, locate_input, as_baseline=as_baseline
    )
    report = Report(source, problems)
    document = check_shape(report)
    directory = (path if path.is_dir() else path.parent).resolve()
    context = Context(document, report, directory, locate_input)
    hosts = resolve_hosts(context)
    images = resolve_images(context, as_baseline=as_baseline)
    policies = resolve_policies(context)
    tenants = TenantResolver(context, hosts, images, policies).resolve()
    users = ((a.tenant, a.consistency_group) for t in tenants.values() for a in t.agents.values())
    alerts = document.alerts
    webhook = webhook_secrets(context, alerts, ("alerts",), ALERT_WEBHOOK_FILE) if alerts else {}
    keys = document.backup.secrets if document.backup else {}
    headers = document.tracing.headers if document.tracing else {}
    fleet = by_name(
        Fleet,
        document,
        path=path,
        directory=directory,
        firecracker=resolve_firecracker(context),
        hosts=hosts,
        rollout=resolve_rollout(context, hosts),
        alert_secrets=frozen(webhook.items()),
        alert_format=alerts.format if alerts else "slack",
        review=policies.review,
        checks=resolve_checks(context),
        tests=frozen(document.tests.items()),
        images=images,
        promote_from=context.local_path(document.promote_from) if document.promote_from else None,
        repositories=resolve_repositories(context, users),
        tenants=tenants,
        operators=resolve_operators(context),
        ingress=resolve_ingress(context),
        metrics=resolve_metrics(context, hosts),
        backup_keys=tuple(context.secret_text(s, ("backup", key)) for key, s in keys.items()),
        tracing_secrets=tuple(
            context.secret_text(s, ("tracing", "headers", name)) for name, s in headers.items()
        ),
        suspend_policies=policies.suspend,
        source=source,
    )
    if not as_baseline:
        check_safety(context, fleet)
        check_feasibility(context, fleet)
        check_unused(context, hosts)
    if report.problems:
        raise SpecError(report.problems)
    return fleet
