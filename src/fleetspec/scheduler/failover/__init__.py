"""Has the other hosts take over from a lost one. The bucket's conditional writes decide.

- A host serves until its deadline. Renewing its host lease moves that, and so does a promise from
  every witness that the lease names. Once the deadline has passed, only the bucket revives it.
- Only a witness marks a lease as lost, after it has seen it unchanged for longer than a deadline
  lasts. It counts from its last promise, and from its own start. So a lost host has stopped.
- Claims on a lost host's units are all in one object, which each host follows in order. A claimant
  reads that object before the lease. A returning host writes its lease and then that object. So a
  claim either fails, or is seen by the host that it takes from.
- A new owner gives each instance a row at once or at its first request, and leaves it cold.
"""
