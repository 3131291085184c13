"""Carries plans out on live hosts: locks, waves, health checks, moves and recovery."""
