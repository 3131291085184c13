# Production runs the images that `fleetspec promote` pinned. The addresses are examples.
version: 1
name: shop-production
include: [../common]
vars: {environment: production, users: 5000}
promote_from: ../staging

deploys:
  data: {journal_size: 8G}

groups:
  canary: {}
  main: {}
rollout:
  - {group: canary, soak: 10m}
  - {group: main, batch: 1}

x-large: &large {vcpus: 48, memory: 192GiB, disk: 3TiB}
hosts:
  kvm-1: {address: kvm-1.example.com, group: canary, capacity: *large}
  kvm-2: {address: kvm-2.example.com, group: main, capacity: *large}
  kvm-3: {address: kvm-3.example.com, group: main, capacity: *large}
