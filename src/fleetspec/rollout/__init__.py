"""Carries plans out on live hosts: locks, waves, health checks, moves and recovery.

A storage id enters the lock only after the health check, so an interrupted first apply never looks
like lost storage.
"""
