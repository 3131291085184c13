"""The host's database: instances, an index of their snapshots, and the audit trail."""
