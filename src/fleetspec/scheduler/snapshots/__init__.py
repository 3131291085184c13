"""Seals, signs and verifies snapshots. All of this blocks, so run it in a thread."""
