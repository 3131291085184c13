"""Debian packages, from the host's own mirror. They are only ever added."""

from pyinfra.operations import apt, server

from fleetspec.rollout.deploy_context import current_target

target = current_target()

if missing := target.plan.packages:
    server.shell(
        name=target.progress.step("packages", f"installing {', '.join(missing)}"),
        # After a power cut in mid-install, apt does nothing until dpkg has caught up.
        commands=['test -z "$(dpkg --audit; ls /var/lib/dpkg/updates)" || dpkg --configure -a'],
        _env={"DEBIAN_FRONTEND": "noninteractive"},
    )
    # A new server is often busy with its own updates, and this lock cannot be waited for.
    apt.update(name="package lists", _retries=5, _retry_delay=3)
    apt.packages(
        name="install",
        packages=list(missing),
        no_recommends=True,
        extra_install_args="--no-remove -o DPkg::Lock::Timeout=600",
    )
