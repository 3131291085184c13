"""The supervisor and the agents' SDK, which run inside a VM on the standard library alone."""
