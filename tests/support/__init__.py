"""How tests and benchmarks run the command and start labs."""
