"""Examines checkpoints and images, mostly in scratch instances that are then erased."""
