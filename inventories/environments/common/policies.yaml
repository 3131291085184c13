risk_policies:
  support:
    tiers:
      low: {}
      medium: {checkpoint: vm}
      critical: {checkpoint: vm, approval: {by: finance}}
    rules:
      - {service: billing, method: GET, tier: low}
      - {service: billing, path: /refunds, when: {amount: {max: 50}}, tier: medium}

tests:
  small-refund:
    agent: shop/assistant
    call: {service: billing, method: POST, path: /refunds, body: {amount: 20}}
    tier: medium
  large-refund:
    agent: shop/assistant
    call: {service: billing, method: POST, path: /refunds, body: {amount: 5000}}
    tier: critical
  no-paste-site: {agent: shop/assistant, egress: "paste.example:443", allowed: false}
