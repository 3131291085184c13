"""Sealing, signing and checking what is saved. All of it blocks, so run it in a thread."""
