"""Loops that change instances as time passes or as the release changes."""
