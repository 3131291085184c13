# For `promtool test rules`. Each alert fires for the host `bad`, and none for `good`.
rule_files: [../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'fleetspec_backup_behind_seconds{instance="bad"}', values: 3000x40}
      - {series: 'fleetspec_backup_behind_seconds{instance="good"}', values: 900x40}
      - {series: 'fleetspec_backup_every_seconds{instance="bad"}', values: 900x40}
      - {series: 'fleetspec_backup_every_seconds{instance="good"}', values: 900x40}
      - {series: 'up{job="fleetspec", instance="bad"}', values: 0x40}
      - {series: 'up{job="fleetspec", instance="good"}', values: 1x38 0 0}
      - {series: 'process_start_time_seconds{job="fleetspec", instance="bad"}', values: 0+60x40}
      - {series: 'process_start_time_seconds{job="fleetspec", instance="good"}', values: 0x35 9x4}
      - {series: 'fleetspec_ingress_refusals_total{instance="bad", tenant="t", error="unavailable"}', values: 0+9x40}
      - {series: 'fleetspec_ingress_refusals_total{instance="bad", tenant="t", error="limited"}', values: 0+9x40}
      - {series: 'fleetspec_ingress_refusals_total{instance="good", tenant="t", error="unavailable"}', values: 0+1x40}
      - {series: 'fleetspec_ingress_refusals_total{instance="good", tenant="t", error="limited"}', values: 0x35 9x4}
      - {series: 'fleetspec_ingress_replies_total{instance="good", tenant="t", agent="a", status="2xx"}', values: 0+99x40}
      - {series: 'fleetspec_storage_free_bytes{instance="bad"}', values: 1x40}
      - {series: 'fleetspec_storage_free_bytes{instance="good"}', values: 9x40}
      - {series: 'fleetspec_storage_reserve_bytes{instance="bad"}', values: 5x40}
      - {series: 'fleetspec_storage_reserve_bytes{instance="good"}', values: 5x40}
      - {series: 'fleetspec_problems{instance="bad"}', values: 1x40}
      - {series: 'fleetspec_problems{instance="good"}', values: 0x35 1x4}
      - {series: 'fleetspec_operations_total{instance="bad", agent="first", action="lose-memory"}', values: _x35 1x5}
      - {series: 'fleetspec_operations_total{instance="bad", agent="again", action="lose-memory"}', values: 1x35 2x4}
      - {series: 'fleetspec_operations_total{instance="good", action="lose-memory"}', values: 1x24 stale 1x14}
      - {series: 'fleetspec_operation_duration_seconds_bucket{instance="bad", action="wake", le="5.0"}', values: 0+1x40}
      - {series: 'fleetspec_operation_duration_seconds_bucket{instance="bad", action="wake", le="10.0"}', values: 0+9x40}
      - {series: 'fleetspec_operation_duration_seconds_bucket{instance="bad", action="wake", le="+Inf"}', values: 0+9x40}
      - {series: 'fleetspec_operation_duration_seconds_bucket{instance="good", action="wake", le="5.0"}', values: 0+9x40}
      - {series: 'fleetspec_operation_duration_seconds_bucket{instance="good", action="wake", le="+Inf"}', values: 0+9x40}
      - {series: 'fleetspec_tenant_usage_instances{instance="bad", tenant="t"}', values: 95x40}
      - {series: 'fleetspec_tenant_budget_instances{instance="bad", tenant="t"}', values: 100x40}
      - {series: 'fleetspec_tenant_usage_instances{instance="good", tenant="t"}', values: 95x40}
      - {series: 'fleetspec_ingress_certificate_expiry_timestamp_seconds{instance="bad"}', values: 86400x40}
      - {series: 'fleetspec_ingress_certificate_expiry_timestamp_seconds{instance="good"}', values: 0x40}
      - {series: 'fleetspec_open_actions{instance="bad", state="unknown"}', values: 1x40}
      - {series: 'fleetspec_open_actions{instance="good", state="pending"}', values: 1x40}
      - {series: 'fleetspec_crash_looping_instances{instance="bad"}', values: 0x30 1 0 1 1 0 1 1 1 0 1}
      - {series: 'fleetspec_crash_looping_instances{instance="good"}', values: 0x38 1 0}
      - {series: 'fleetspec_agent_restarts_total{instance="bad"}', values: 0+1x40}
      - {series: 'fleetspec_agent_restarts_total{instance="good"}', values: 1x35 2x4}
      - {series: 'fleetspec_agent_out_of_memory_kills_total{instance="bad"}', values: _x35 1x5}
      - {series: 'fleetspec_agent_out_of_memory_kills_total{instance="good"}', values: 1x40}
      - {series: 'fleetspec_full_disk_instances{instance="bad"}', values: 1x40}
      - {series: 'fleetspec_full_disk_instances{instance="good"}', values: 0x38 1 1}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="FleetspecSchedulerDown", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecSchedulerRestarting", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecRequestsFailing", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecStorageInReserve", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecProblems", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecMemoryLost", instance="bad"}', value: 2}
          - {labels: '{alertname="FleetspecAgentsCrashLooping", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecAgentRestarting", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecAgentOutOfMemory", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecAgentDiskFull", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecOutcomeUnknown", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecWakesSlow", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecTenantLimited", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecBudgetNearlySpent", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecBackupBehind", instance="bad"}', value: 1}
          - {labels: '{alertname="FleetspecCertificateExpiring", instance="bad"}', value: 1}
