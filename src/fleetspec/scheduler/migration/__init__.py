"""Instances that change hosts: what is sent, how it leaves, and how it arrives."""
