"""The scheduler's side of the ingress: its unit, its settings, and its workers' leases."""
