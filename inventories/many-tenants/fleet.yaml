# Five hosts in three groups, shared by the tenants under tenants/. The addresses are examples.
version: 1
name: many-tenants

ssh: {user: ops}
storage: {reserve: 10%}
alerts: {webhook: {env: FLEET_ALERT_URL}}
metrics: {port: 9464}    # on loopback, for a collector on each host
prices: {vcpu_hour: 0.04, memory_gib_hour: 0.005, storage_gib_month: 0.08, host_month: 350}
ingress:
  tls: {cert: {env: FLEET_TLS_CERT}, key: {env: FLEET_TLS_KEY}}

groups:
  canary: {}
  north:
    labels: {site: north}
    ssh: {jump: gate.north.example.com}
  south:
    labels: {site: south}
    storage: {path: /srv/fleetspec}

x-large: &large {vcpus: 48, memory: 192GiB, disk: 3TiB}

hosts:
  canary-1:
    address: canary-1.example.com
    group: canary
    capacity: {vcpus: 8, memory: 32GiB, disk: 500GiB}
  north-1: {address: north-1.example.com, group: north, capacity: *large}
  north-2: {address: north-2.example.com, group: north, capacity: *large}
  south-1: {address: south-1.example.com, group: south, capacity: *large}
  south-2: {address: south-2.example.com, group: south, capacity: *large}

rollout:
  - {group: canary, soak: 5m}
  - {group: north, batch: 1, soak: 1m}
  - {group: south, batch: 50%}

review:
  mass_restart:
    flag: restarted
    over: 50
    message: Merge this outside office hours.
  keep_research:
    flag: destroyed
    tenants: [research]
    level: fail
    message: Research agents hold experiments that cannot be rerun.
