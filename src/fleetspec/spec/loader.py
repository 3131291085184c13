"""Loads a Fleet from its files, or reports all of their problems."""

import os
from collections.abc import Callable
from pathlib import Path

from fleetspec.contract.layout import ALERT_WEBHOOK_FILE
from fleetspec.spec import private_files
from fleetspec.spec.context import Context, frozen
from fleetspec.spec.conversion import by_name
from fleetspec.spec.feasibility import check_feasibility
from fleetspec.spec.files import read_source
from fleetspec.spec.fleet import DebianRecipe, Fleet, Image
from fleetspec.spec.git import resolve_repositories
from fleetspec.spec.hosts import (
    resolve_firecracker,
    resolve_hosts,
    resolve_ingress,
    resolve_metrics,
    resolve_rollout,
)
from fleetspec.spec.model import images as model
from fleetspec.spec.model.document import Document
from fleetspec.spec.oci import Archived, Published, split_archive
from fleetspec.spec.policies import resolve_policies
from fleetspec.spec.problems import SpecError
from fleetspec.spec.safety import check_safety
from fleetspec.spec.services import webhook_secrets
from fleetspec.spec.shape import Report, check_shape
from fleetspec.spec.tenants import TenantResolver


def load(
    path: Path | str, locate_input: Callable[[Path], Path] = Path, *, as_baseline: bool = False
) -> Fleet:
    """Read a fleet, touching no secret and no network. Raises SpecError or UsageError.

    `locate_input` may put another path in place of one that an image copies. A baseline is the
    older side of a diff. It may be unsafe or infeasible, so that its fix can be reviewed.
    """
    path = Path(path)
    source, problems = read_source(path, Document.model_fields, as_baseline=as_baseline)
    report = Report(source, problems)
    document = check_shape(report)
    directory = (path if path.is_dir() else path.parent).resolve()
    context = Context(document, report, directory, locate_input)
    hosts = resolve_hosts(context)
    secret_files: set[Path] = set()
    own_files: set[Path] = set()
    if any(given.debian and given.debian.files for given in document.images.values()):
        secret_files = private_files.secret_files(context)
        own_files = private_files.own_files(path, directory)
    images = frozen(
        (name, _image(context, name, given, secret_files | own_files))
        for name, given in document.images.items()
    )
    policies = resolve_policies(context)
    tenants = TenantResolver(context, hosts, images, policies).resolve()
    users = ((a.tenant, a.consistency_group) for t in tenants.values() for a in t.agents.values())
    alerts = document.alerts
    webhook = webhook_secrets(context, alerts, ("alerts",), ALERT_WEBHOOK_FILE) if alerts else {}
    keys = document.backup.secrets if document.backup else {}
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
        images=images,
        repositories=resolve_repositories(context, users),
        tenants=tenants,
        ingress=resolve_ingress(context),
        metrics=resolve_metrics(context, hosts),
        backup_keys=tuple(context.secret_text(s, ("backup", key)) for key, s in keys.items()),
        suspend_policies=policies.suspend,
        source=source,
    )
    if not as_baseline:
        check_safety(context, fleet)
        check_feasibility(context, fleet)
        _refuse_copied_secrets(context, secret_files)
    if report.problems:
        raise SpecError(report.problems)
    return fleet


def _refuse_copied_secrets(context: Context, secret_files: set[Path]) -> None:
    for name, image in context.document.images.items():
        for written in image.debian.files if image.debian else ():
            at = ("images", name, "debian", "copy", written)
            path = private_files.real(context.local_path(written))
            if ".git" in path.relative_to(os.path.commonpath((path, context.directory))).parts:
                message = f"`{written}` is git's own data, which can hold secrets; remove it here"
                context.report.add(at, message)
            elif path in secret_files:
                context.report.add(
                    at,
                    f"`{written}` is a file that the spec names as a secret, and every guest can "
                    "read its image; remove it here, and use an agent's `secrets`",
                )


def _image(context: Context, name: str, given: model.Image, private: set[Path]) -> Image:
    return Image(
        name=name,
        debian=_recipe(context, name, given.debian, private) if given.debian else None,
        oci=_oci(context, name, given.oci, given.registry) if given.oci else None,
        command=given.command or (),
        env=frozen(given.env.items()),
        workdir=given.workdir or ("" if given.oci else "/"),
        start=given.start,
    )


def _oci(
    context: Context, name: str, reference: str, access: model.Registry | None
) -> Archived | Published:
    at = ("images", name, "registry")
    if archive := split_archive(reference):
        if access:
            context.report.add(at, "an archive comes from no registry; remove `registry`")
        return Archived(reference, context.local_path(archive[0]), archive[1])
    if access is None:
        return Published(reference)
    login = None
    if access.username and access.password:
        login = (access.username, context.secret_text(access.password, (*at, "password")))
    ca = context.local_path(access.ca) if access.ca else None
    return Published(reference, login, ca, access.insecure)


def _recipe(context: Context, name: str, given: model.Debian, private: set[Path]) -> DebianRecipe:
    copy, from_fleet = [], []
    left_out: set[Path] = set()
    for written, destination in given.files.items():
        local = context.locate_input(context.local_path(written))
        if not os.path.exists(local):
            message = f"`{written}` does not exist; paths start at the fleet's directory"
            context.report.add(("images", name, "debian", "copy", written), message)
        copy.append((local, destination))
        from_fleet.append(os.path.relpath(context.local_path(written), context.directory))
        left_out |= private_files.within(private, context.local_path(written), local)
    return by_name(
        DebianRecipe,
        given,
        packages=tuple(sorted(set(given.packages))),
        copy=tuple(copy),
        fleet_directory=context.directory,
        from_fleet=tuple(from_fleet),
        withheld=frozenset(left_out),
    )
