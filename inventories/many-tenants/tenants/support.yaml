tenants:
  support:
    key: {env: SUPPORT_KEY}
    hosts: {group: [north, south]}
    budget: {instances: 5100, awake: 400, storage: 2TiB}
    clients:
      portal: {tokens: [{env: SUPPORT_PORTAL_TOKEN}], agents: [concierge]}
    agents:
      concierge: {extends: worker, per_user: {max: 5000, expire_after: 180d}}
      triage: {extends: worker, count: 60}    # support/triage/1 to support/triage/60
      dispatcher: {extends: worker, suspend: always_on}
