tenants:
  support:
    key: {env: SUPPORT_KEY}
    hosts: {group: [north, south]}
    agents:
      triage: {extends: worker, count: 60}    # support/triage/1 to support/triage/60
      dispatcher: {extends: worker, suspend: always_on}
