tenants:
  platform:
    key: {env: PLATFORM_KEY}
    hosts: {group: canary}    # so that it meets every change first
    agents:
      smoke: {extends: worker, on_incompatible: cold_boot}
