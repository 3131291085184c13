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
      - {kind: model, method: GET, tier: low}
      - {kind: model, method: HEAD, tier: low}
      - {kind: http, method: GET, tier: low}
      - {kind: http, method: HEAD, tier: low}
      - {tool: "read_*", tier: low}
      - {tool: "get_*", tier: low}
      - {tool: "list_*", tier: low}
      - {tool: "search_*", tier: low}
      - {tool: resources/read, tier: low}
      - {tool: prompts/get, tier: low}
      # Inference. A model service's files, batches and tuning jobs are not.
      - {kind: model, method: POST, path: "/**/completions", tier: low}
      - {kind: model, method: POST, path: "/**/responses", tier: low}
      - {kind: model, method: POST, path: "/**/responses/input_tokens", tier: low}
      - {kind: model, method: POST, path: "/**/responses/compact", tier: low}
      - {kind: model, method: POST, path: "/messages", tier: low}
      - {kind: model, method: POST, path: "/**/v1/messages", tier: low}
      - {kind: model, method: POST, path: "/**/messages/count_tokens", tier: low}
      - {kind: model, method: POST, path: "/**/embeddings", tier: low}
      - {kind: model, method: POST, path: "/**/embed", tier: low}
      - {kind: model, method: POST, path: "/**/moderations", tier: low}
      - {kind: model, method: POST, path: "/**/rerank", tier: low}
      - {kind: model, method: POST, path: "/**/chat", tier: low}
      - {kind: model, method: POST, path: "/**/generate", tier: low}
      - {kind: model, method: POST, path: "/**/audio/speech", tier: low}
      - {kind: model, method: POST, path: "/**/audio/transcriptions", tier: low}
      - {kind: model, method: POST, path: "/**/audio/translations", tier: low}
      - {kind: model, method: POST, path: "/**/images/generations", tier: low}
      - {kind: model, method: POST, path: "/**/images/edits", tier: low}
      - {kind: model, method: POST, path: "/**/*:generateContent", tier: low}
      - {kind: model, method: POST, path: "/**/*:streamGenerateContent", tier: low}
      - {kind: model, method: POST, path: "/**/*:countTokens", tier: low}
      - {kind: model, method: POST, path: "/**/*:embedContent", tier: low}
      - {kind: model, method: POST, path: "/**/*:batchEmbedContents", tier: low}
      - {kind: model, method: POST, path: "/**/*:predict", tier: low}
      - {kind: model, method: POST, path: "/**/*:rawPredict", tier: low}
      - {kind: model, method: POST, path: "/**/*:streamRawPredict", tier: low}
      - {kind: model, method: POST, path: "/**/converse", tier: low}
      - {kind: model, method: POST, path: "/**/converse-stream", tier: low}
      - {kind: model, method: POST, path: "/**/invoke", tier: low}
      - {kind: model, method: POST, path: "/**/invoke-with-response-stream", tier: low}
      # File edits, by the agent's own tools: a checkpoint of its VM can undo them.
      - {kind: guest, tool: "write_file*", tier: medium}
      - {kind: guest, tool: "edit_file*", tier: medium}
      - {kind: guest, tool: "create_file*", tier: medium}
      - {kind: guest, tool: apply_patch, tier: medium}
      - {kind: guest, tool: file_editor, tier: medium}
