"""Describes the difference between two specs, in the terms that a reviewer needs."""
