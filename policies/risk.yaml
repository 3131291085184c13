# A fleet that defines this name replaces it. Its tenants need the approvers `operators`.
risk_policies:
  standard:
    tiers:
      low: {checkpoint: none}
      medium: {checkpoint: vm}
      high: {checkpoint: group}
      critical:
        checkpoint: group
        approval: {by: operators, within: 24h}
    default: critical
    rules:
      # Reads.
      - {kind: model, tier: low}
      - {kind: http, method: GET, tier: low}
      - {kind: http, method: HEAD, tier: low}
      - {tool: "read_*", tier: low}
      - {tool: "get_*", tier: low}
      - {tool: "list_*", tier: low}
      - {tool: "search_*", tier: low}
      - {tool: resources/read, tier: low}
      - {tool: prompts/get, tier: low}
      # File edits, by the agent's own tools: a checkpoint of its VM can undo them.
      - {kind: guest, tool: "write_file*", tier: medium}
      - {kind: guest, tool: "edit_file*", tier: medium}
      - {kind: guest, tool: "create_file*", tier: medium}
      - {kind: guest, tool: apply_patch, tier: medium}
      - {kind: guest, tool: file_editor, tier: medium}
