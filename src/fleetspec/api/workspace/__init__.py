"""Processes, files and ports in an instance. This runs in the ingress of the instance's host."""
