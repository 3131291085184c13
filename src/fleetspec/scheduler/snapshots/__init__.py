"""Seals, signs and verifies snapshots. All of this blocks, so run it in a thread.

- A manifest says whether the default policy took it, so that this policy can spare earlier
  checkpoints without pinning them.
- A damaged disk gets a new modification time, so that every later check hashes it.
"""
