tenants:
  research:
    key:    # in mid-rotation, newest first
      - {command: [pass, show, research/key-2]}
      - {command: [pass, show, research/key-1]}
    hosts: {labels: {site: north}}
    agents:
      analyst:
        extends: worker
        count: 6
        vcpus: 4
        memory: 8GiB
        disk: 100GiB
        suspend: patient
        snapshots: long
        protect: true
        secrets: {DATASET_KEY: {env: RESEARCH_DATASET_KEY}}
