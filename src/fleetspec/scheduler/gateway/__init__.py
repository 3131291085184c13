"""Carries guests' calls to their services, which they cannot reach otherwise."""
