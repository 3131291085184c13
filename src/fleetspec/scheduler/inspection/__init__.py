"""Examines checkpoints and images, mostly in scratch instances that are then erased.

Drills run in the scheduler, so that they prove the path that a restore takes. A review lists disks
in scratch VMs, because the host mounts none.
"""
