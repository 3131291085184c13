"""Replays traces of activity under suspend policies, and prices the result."""
