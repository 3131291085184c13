# What any tenant may use. In variables and secret references, {tenant} becomes its name.
images:
  counter:
    debian: {packages: [python3], copy: {./app: /app}}
    command: [python3, /app/counter.py]

suspend_policies:
  patient: {idle_after: 10m, verify_disk: always}

snapshot_policies:
  long:
    every: 6h
    keep: {within: 7d, weekly: 12}
    drill: {every: 7d, sample: 25%}

blueprints:
  worker:
    image: counter
    health: /healthz
    env: {TEAM: "{tenant}"}
    snapshots: hourly
