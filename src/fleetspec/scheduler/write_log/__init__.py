"""Serves guests' write logs, and finds the way to a point in time.

- The guest asks for its replay only after a start, a restore or a crash, so a wake pays nothing.
- A batch goes to the bucket before it goes to the host's disk. So whatever the host has, it can
  acknowledge when the guest asks again.
- A restore adds a jump to the instance's row, and deletes no entry, so that it can be undone.
"""
