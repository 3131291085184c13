"""Calls to a service, for the tests of risk policies."""

from fleetspec.contract.risk import ServiceConfig
from fleetspec.policy import intents

JSON = [("Content-Type", "application/json")]
APPROVERS = {"operators": {"members": {"lead": {"public_key": "ssh-ed25519 " + "A" * 68}}}}


def intent(method, target, body=b"", headers=JSON, kind="http"):
    service = ServiceConfig(kind=kind, url="http://127.0.0.1:1")
    return intents.of_request("billing", service, method, target, headers, body)
