"""Compares the spec with what the hosts have, and makes a plan for each. It changes no host."""
