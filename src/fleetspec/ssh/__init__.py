"""Runs commands on hosts as root over SSH, with strict host key checks and no prompts."""
