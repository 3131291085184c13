"""The format as it is written. The JSON Schema and docs/spec.md are generated from it."""
