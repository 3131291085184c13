"""Backups in an S3-compatible bucket, whose conditional writes decide who owns an instance.

Backup runs in the scheduler, because an action cannot wait for a worker to start.
"""
