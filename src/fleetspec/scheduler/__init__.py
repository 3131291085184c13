"""All that runs on a host."""
