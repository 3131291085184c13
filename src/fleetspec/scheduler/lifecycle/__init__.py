"""Every change to an instance.

`states` has the transition table, and `manager` is the entry point for other packages. The other
modules each carry out one operation. One that takes a `LockedInstance` needs the instance's lock.

- A woken VM keeps its wake slot while briefly busy, so that queued wakes cannot starve its hooks.
- A fresh template has not mounted its disk, so a cold start is also a load, and its memory is a
  small difference too.
- The guest says which secrets its process began with, which stays true through restores and forks.
  The host measures disk and egress work itself, so that a guest cannot hide it.
"""
