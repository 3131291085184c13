"""Planning against live hosts, and changing them through pyinfra. docs/rollout.md is the manual."""
