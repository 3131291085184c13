"""What crosses a boundary: the host's files, manifests and the control API."""
