"""The host's database: instances, an index of their snapshots, and the audit trail.

Additions to `state.db` raise no version, because a rollback's scheduler must still open it.
"""
