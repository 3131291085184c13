"""Renders the shipped templates. Equal inputs are rendered once, however many agents share them."""

import functools

import jinja2

from fleetspec import resources
from fleetspec.contract import layout
from fleetspec.contract.host import Artifacts, Boot, Limits, fingerprint
from fleetspec.policy import compatibility
from fleetspec.policy.egress import FORBIDDEN

_LAUNCHER_TEMPLATE = "fleetspec-host"
_VM_FILES = (layout.JAILER_FILE, layout.VM_FILE, layout.NETWORK_FILE)


class Templates:
    def __init__(self, firecracker_version: str) -> None:
        self._abilities = {
            "kvm_clock": compatibility.kvm_clock_stands_still(firecracker_version),
            "reports_free_pages": compatibility.reports_free_pages(firecracker_version),
        }
        self._environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(resources.shipped("templates")),
            undefined=jinja2.StrictUndefined,
            keep_trailing_newline=True,
            auto_reload=False,
        )
        self._vm_files: dict[object, dict[str, bytes]] = {}
        self.runtime = functools.cache(self._runtime)

    def vm_files(self, boot: Boot, egress: tuple[str, ...], limits: Limits) -> dict[str, bytes]:
        key = (boot.vcpus, boot.memory, egress, limits)
        if key not in self._vm_files:
            size = {"vcpus": boot.vcpus, "memory": boot.memory}
            variables = {"boot": size, "egress": egress, "limits": limits, "forbidden": FORBIDDEN}
            variables |= self._abilities
            self._vm_files[key] = {name: self._render(name, **variables) for name in _VM_FILES}
        return self._vm_files[key]

    def _runtime(self, storage: str, artifacts: Artifacts) -> tuple[str, dict[str, bytes]]:
        """Return the digest of the units and the launcher, and those files by release path."""
        units = {f"systemd/{unit}": self._render(unit, storage=storage) for unit in layout.UNITS}

        def with_launcher(digest: str) -> dict[str, bytes]:
            variables = {"storage": storage, "artifacts": artifacts, "runtime": digest}
            return {**units, layout.LAUNCHER: self._render(_LAUNCHER_TEMPLATE, **variables)}

        # The launcher holds the digest, so the digest is of a launcher that holds none.
        digest = fingerprint(with_launcher(""))
        return digest, with_launcher(digest)

    def _render(self, name: str, **variables: object) -> bytes:
        template = self._environment.get_template(f"{name}.j2")
        return template.render(layout=layout, **variables).encode()
