"""The types that processes share: the host's files, manifests and the control API."""
