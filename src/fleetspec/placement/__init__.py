"""Assigns a host to each instance, and keeps that placement in fleet.lock."""
