"""The audit trail, metering and alerts: what the scheduler records about its instances.

Hosts record time and bytes, and `cost` prices them, so new prices need no rollout.
"""
