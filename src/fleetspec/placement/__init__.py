"""Gives each instance a host, and keeps that placement in fleet.lock."""
