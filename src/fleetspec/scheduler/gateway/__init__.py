"""The only way from a guest to its services. docs/risk.md is its manual."""
