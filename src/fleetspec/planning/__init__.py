"""Compares the spec with what the hosts have, and makes a plan for each. It changes no host.

`plan` reads instances' files, and checks stores with a standard-library script, so it works with an
older or stopped scheduler.
"""
