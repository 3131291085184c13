"""Consistency groups and cuts, which take part in the lifecycle through its hooks."""
