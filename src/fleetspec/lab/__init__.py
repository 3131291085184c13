"""Disposable local hosts, and a fleet for them."""

from fleetspec.lab.lifecycle import cut_power, down, power_on, set_clock, up

__all__ = ["cut_power", "down", "power_on", "set_clock", "up"]
