"""The control API on the host's Unix socket."""
