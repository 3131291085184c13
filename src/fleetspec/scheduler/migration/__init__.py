"""Moves instances between hosts, in units: one declared instance, or one shard of users."""
