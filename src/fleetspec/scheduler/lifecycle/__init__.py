"""Every change to an instance.

`states` has the transition table, and `manager` is the entry point for other packages. The other
modules each carry out one operation. One that takes a `LockedInstance` needs the instance's lock.
"""
