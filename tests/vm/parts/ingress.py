"""The ingress with TLS, the metrics page, and clients for both tenants."""

from tests.support import certificates

PORT, METRICS_PORT = 8443, 9464
TOKENS = {
    name: f"planted-client-token-5f2c9a71-{name}" for name in ("web", "web-next", "kiosk", "other")
}


def declare(lab, fleet, stack):
    open_doors(lab, fleet)
    fleet["tenants"]["demo"]["clients"]["kiosk"] = {
        "tokens": _token("kiosk"),
        "agents": ["napper"],
    }
    agents = fleet["tenants"]["demo"]["agents"]
    agents["visited"] = {**agents["subject"], "per_user": {"max": 2}}


def open_doors(lab, fleet):
    secrets = lab.directory / "secrets"
    if not (secrets / "tls-cert").exists():
        for name, content in zip(("tls-cert", "tls-key"), certificates.issue(), strict=True):
            (secrets / name).write_bytes(content)
    for name, token in TOKENS.items():
        (secrets / f"client-{name}").write_text(f"{token}\n")
    tls = {"cert": {"file": "secrets/tls-cert"}, "key": {"file": "secrets/tls-key"}}
    fleet["ingress"] = {"port": PORT, "tls": tls}
    fleet["metrics"] = {"port": METRICS_PORT}
    fleet["tenants"]["demo"]["clients"] = {"web": {"tokens": [_token("web"), _token("web-next")]}}
    fleet["tenants"]["other"]["clients"] = {"app": {"tokens": _token("other")}}


def _token(name):
    return {"file": f"secrets/client-{name}"}
