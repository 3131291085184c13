"""Placement, the desired state of each host, and differences. It reads only shipped files."""
