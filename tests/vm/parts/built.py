"""Agents that `apply` builds: `demo/docker` from a Dockerfile, and `demo/node` with npm."""

from tests.support import oci, releases

AGENT = {"per_user": {"max": 9}, "suspend": "manual", "persist": ["/data"], "disk": "256MiB"}


def declare(lab, fleet, stack):
    base = releases.push_base(stack.enter_context(oci.registry()))
    fleet["images"]["docker-1"] = releases.boxed_image(lab, base, 1, start="warm")
    fleet["images"]["node-1"] = releases.node_image(lab, 1)
    fleet["tenants"]["demo"]["agents"].update(
        docker={**AGENT, "image": "docker-1", "hooks": {"after_restore": ["true"]}},
        node={**AGENT, "image": "node-1"},
    )
