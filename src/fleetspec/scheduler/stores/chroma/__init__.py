"""The Chroma store. Each instance has a database, which its guest reaches through `proxy`.

The design follows from what Chroma 1.5.9 does:

- It has no users, and finds a collection by its id whatever database the path names. So the proxy
  checks each request, against a login that the driver keeps on the server (`logins`).
- It cannot rename a database. So a restore stages collections in the live database, under names
  that the proxy hides, and then renames them.
- It keeps the list-valued metadata of a deleted collection, and gives it to the next records that
  anyone adds. So a collection is always emptied before it is deleted.
- It rounds a cosine collection's vectors at each write. So a restore compares what it loaded within
  that rounding, and the login records which fingerprint stands for the capture's.
"""
