"""Turns YAML into a validated, immutable Fleet, with source positions."""

from fleetspec.spec.fleet import Agent, Fleet, Host, Image, Operator, Tenant
from fleetspec.spec.loader import load
from fleetspec.spec.problems import Position, Problem, SpecError
from fleetspec.spec.secrets import SecretRef

__all__ = [
    "Agent",
    "Fleet",
    "Host",
    "Image",
    "Operator",
    "Position",
    "Problem",
    "SecretRef",
    "SpecError",
    "Tenant",
    "load",
]
