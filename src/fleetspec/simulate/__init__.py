"""Traces of activity, what suspend policies make of them, and what that costs."""
