"""Serves applications' requests to agents."""
