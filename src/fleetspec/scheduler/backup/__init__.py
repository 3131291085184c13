"""Backups in an S3-compatible bucket, whose conditional writes decide who owns an instance."""
