# Every section of the format.
version: 1
name: museum
firecracker: {version: "1.17.0"}
guest: {mirror: "https://mirror.example/debian", revision: spring}
ssh: {user: ops, port: 22, key: id, known_hosts: known, jump: "me@gate.example:2222"}
storage: {path: /srv/agents, reserve: 20GiB, overcommit: 4}
groups:
  east: {labels: {wing: east}}
hosts:
  one: {address: 192.0.2.1, capacity: {vcpus: 8, memory: 32GiB, disk: 1TiB}, group: east}
  two: {address: "2001:db8::2", capacity: {vcpus: 8, memory: 32GiB, disk: 1TiB}, group: east}
  old:
    address: old.example
    capacity: {vcpus: 2, memory: 4GiB, disk: 100GiB}
    kvm: false
    state: draining
rollout:
  - {group: default, soak: 1m}
  - {group: east, batch: 50%, max_failures: 1}
alerts: {webhook: {env: ALERTS}}
review:
  quiet: {flag: restarted, level: fail, tenants: [tours], over: 5}
ingress: {port: 443, tls: {cert: {file: cert}, key: {file: key}}}
backup: {url: "s3://vault/museum", access_key: {env: ID}, secret_key: {env: KEY}, every: 1h}
failover: {after: 2m}
prices: {vcpu_hour: 0.03}
images:
  guide: {oci: "images.example/guide:4", start: warm}
  shell: {debian: {packages: [busybox]}, command: [busybox, httpd], env: {A: b}, workdir: /srv}
services:
  llm: {kind: model, url: "https://llm.example", bearer: {file: "{tenant}/llm"}}
suspend_policies:
  nap: {idle_after: 1m, waiting_after: 2s, wake_timeout: 5s, verify_disk: always, unresponsive_after: 45s}
snapshot_policies:
  often: {every: 10m, keep: {within: 2h, daily: 3}, drill: {every: 1d, sample: 50%}}
consistency_groups:
  recall:
    consistency: application
    memory: [{type: redis, url: {env: REDIS}, prefix: "{instance}"}, {type: vm}]
    vector_index: {type: pgvector, url: {env: PG}, schema: "v_{instance}"}
    prompts: {type: git, url: "https://git.example/prompts", ref: main}
    tools: {type: mcp, service: tickets}
    models: {chat: big, embedding: {name: small, dimensions: 64}}
risk_policies:
  careful:
    tiers:
      low: {}
      medium: {checkpoint: vm, review: {deny_paths: ["/etc/*"], max_changed_files: 9}}
      critical: {checkpoint: group, approval: {by: curators}}
    rules:
      - {service: tickets, method: DELETE, tier: critical}
      - {service: tickets, kind: mcp, tool: "refund_*", when: {euros: {max: 20}}, tier: medium}
      - {kind: http, path: "/prices/*", tier: low}
      - {service: llm, tier: low}
blueprints:
  guide:
    image: guide
    risk: careful
    consistency_group: recall
    hooks: {quiesce: [flush]}
    write_log: {}
    snapshots: often
tenants:
  tours:
    key: [{env: NEW}, {command: [cat, old]}]
    hosts: {group: [east], labels: {wing: east}}
    budget:
      {instances: 101, awake: 7, memory: 9GiB, model_tokens_per_day: 1000}
    clients:
      kiosk: {tokens: [{env: KIOSK}], agents: [guide]}
    approvers:
      curators: {members: {desk: {token: {env: DESK}}}, notify: {webhook: {env: HOOK}}}
    services:
      tickets: {kind: mcp, url: "https://tickets.example", headers: {X-Key: {env: TICKETS}}}
    agents:
      guide:
        extends: guide
        per_user: {max: 90, expire_after: 30d}
        services: [llm, tickets]
      sweeper:
        image: shell
        count: 3
        suspend: nap
        protect: true
        renamed_from: cleaner
        env: {WHO: "{tenant}"}
        secrets: {TOKEN: {env: SWEEP}}
        egress: ["*.cdn.example:443", "192.0.2.0/24:22"]
        wake: ["*/15 8-18 * * 1,3"]
