"""Renders what each host should hold. The same inputs always give the same bytes."""
