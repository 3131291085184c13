"""The only way from a guest to its services. docs/gateway.md has the whole path."""
