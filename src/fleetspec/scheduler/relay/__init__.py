"""Carries one request to a running agent and its reply back, for the ingress and `agent call`."""
