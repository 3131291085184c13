"""Carries guests' calls to their services, which they cannot reach otherwise.

The gateway sends only while the guest is asking, so a restart resumes no work.
"""
