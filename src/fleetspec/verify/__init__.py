"""The testinfra checks that `fleetspec verify` runs on live hosts."""
