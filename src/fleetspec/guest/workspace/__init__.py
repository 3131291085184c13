"""Runs commands, moves files and reaches ports for the host. contract/workspace.py describes it."""
