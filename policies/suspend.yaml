# A fleet that defines one of these names replaces it.
suspend_policies:
  interactive:    # the default
    idle_after: 30s
    waiting_after: 5s
  batch:
    idle_after: 5m
    waiting_after: 30s
  always_on:
    idle_after: never
  auto:
    idle_after: auto
    waiting_after: auto
