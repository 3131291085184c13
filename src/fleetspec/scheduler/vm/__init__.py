"""Firecracker processes: their jails, their API and the connections to their guests.

- The guest dials the host and calls are safe to repeat, because a snapshot resets vsock.
- A VM's memory limit rises while it writes a large snapshot. VMs are created one at a time, so that
  each can be charged for its kernel timer thread.
- Files are bind-mounted into jails, because a hard link would change their ctime and force a new
  hash.
- One spare jail waits with an idle Firecracker. The spare's uid owns the disk during a load, which
  changes the disk's stamp. So a sleeper takes the spare only once its disk has a digest.
- A small diff goes to a tmpfs, because syncing scattered pages took most of the pause. Snapshots
  are full on file systems without exact holes, and for guests over 3 GiB before Firecracker 1.14.2.
- A reflinked memory file shares no page cache with its template, so a wake reads ahead what the
  last one touched.
- No diff shows freed pages, so the host finds them in the VM's `pagemap`. Drives take no discards
  before Firecracker 1.17, so the guest reserves its free blocks while the host punches them out.
"""
