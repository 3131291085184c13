"""The audit trail, metering and alerts: what the scheduler records about its instances."""
