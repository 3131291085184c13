"""Handles each action from the agent's request to its outcome."""
