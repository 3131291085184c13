# Example Prometheus rules for fleetspec hosts. docs/operations.md says how to use them.
groups:
  - name: fleetspec
    rules:
      - alert: FleetspecSchedulerDown
        expr: up{job="fleetspec"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} does not answer. See `journalctl -u fleetspec-scheduler`."

      - alert: FleetspecSchedulerRestarting
        expr: changes(process_start_time_seconds{job="fleetspec"}[15m]) > 3
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. See `journalctl -u fleetspec-scheduler`."

      - alert: FleetspecRequestsFailing
        expr: |
          sum by (instance, tenant) (rate(fleetspec_ingress_refusals_total{error=~"unavailable|interrupted|restarting"}[5m]))
            / sum by (instance, tenant) (
              rate(fleetspec_ingress_replies_total[5m]) or rate(fleetspec_ingress_refusals_total[5m])
            ) > 0.05
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Over 5% of {{ $labels.tenant }}'s requests fail. See `journalctl FLEETSPEC_TENANT={{ $labels.tenant }}`."

      - alert: FleetspecStorageInReserve
        expr: fleetspec_storage_free_bytes < fleetspec_storage_reserve_bytes
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} refuses new instances. Free some space or grow the volume."

      - alert: FleetspecProblems
        expr: fleetspec_problems > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} needs attention. Run `fleetspec status`."

      # A series begins at its first event, and increase() does not see that one.
      - alert: FleetspecMemoryLost
        expr: |
          increase(fleetspec_operations_total{action="lose-memory"}[15m]) > 0
            or (
              fleetspec_operations_total{action="lose-memory"}
                unless last_over_time(fleetspec_operations_total{action="lose-memory"}[5m] offset 15m)
            )
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.tenant }}/{{ $labels.agent }} lost memory. Run `fleetspec audit --action lose-memory`."

      - alert: FleetspecAgentsCrashLooping
        expr: max_over_time(fleetspec_crash_looping_instances[2m]) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Agents on {{ $labels.instance }} keep crashing. Run `fleetspec status`."

      - alert: FleetspecAgentRestarting
        expr: increase(fleetspec_agent_restarts_total[15m]) > 3
        labels: {severity: ticket}
        annotations:
          summary: "The {{ $labels.side }} side of {{ $labels.tenant }}/{{ $labels.agent }} restarts often. Run `fleetspec status`."

      - alert: FleetspecAgentOutOfMemory
        expr: |
          increase(fleetspec_agent_out_of_memory_kills_total[15m]) > 0
            or (
              fleetspec_agent_out_of_memory_kills_total
                unless last_over_time(fleetspec_agent_out_of_memory_kills_total[5m] offset 15m)
            )
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.tenant }}/{{ $labels.agent }} ran out of memory. Raise its `memory`."

      - alert: FleetspecAgentDiskFull
        expr: fleetspec_full_disk_instances > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "An agent on {{ $labels.instance }} has a full disk. Run `fleetspec status`."

      - alert: FleetspecOutcomeUnknown
        expr: fleetspec_open_actions{state="unknown"} > 0
        labels: {severity: ticket}
        annotations:
          summary: "An action on {{ $labels.instance }} may or may not have happened. Run `fleetspec action list`."

      - alert: FleetspecWakesSlow
        expr: |
          histogram_quantile(0.95, sum by (instance, le) (
            rate(fleetspec_operation_duration_seconds_bucket{action="wake"}[10m])
          )) > 5
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Wakes on {{ $labels.instance }} take over 5 s. Check its CPU, memory and disk."

      - alert: FleetspecTenantLimited
        expr: rate(fleetspec_ingress_refusals_total{error="limited"}[5m]) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.tenant }} keeps getting 429. Review its `budget` and `per_user.max`."

      - alert: FleetspecBudgetNearlySpent
        expr: |
          fleetspec_tenant_usage_instances / fleetspec_tenant_budget_instances > 0.9
            or fleetspec_tenant_usage_storage_bytes / fleetspec_tenant_budget_storage_bytes > 0.9
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.tenant }} has used over 90% of a budget. Run `fleetspec status`."

      - alert: FleetspecBackupBehind
        expr: fleetspec_backup_behind_seconds > 3 * fleetspec_backup_every_seconds
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "The backup of {{ $labels.instance }} is three rounds behind. Run `fleetspec status`."

      - alert: FleetspecCertificateExpiring
        expr: (fleetspec_ingress_certificate_expiry_timestamp_seconds > 0) - time() < 14 * 86400
        labels: {severity: ticket}
        annotations:
          summary: "The certificate of {{ $labels.instance }} has under 14 days left. Renew `ingress.tls` and apply."
