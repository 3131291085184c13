"""Moves instances between hosts, in units: one declared instance, or one shard of users.

- The operator leads moves and cuts, so hosts need no route to each other for bulk data.
- A move is decided on its source, so it works without a bucket. A rising ownership epoch, stored as
  `tenure`, orders a record's owners.
- A template from another host keeps its own guest and image, because equal names may differ in
  bytes. Firecracker is never taken from another host.
- A host forgets a user's key when the instance leaves, because a later erasure may not reach that
  host.
"""
