"""The audit trail, metering and alerts: what the scheduler records about its instances.

Hosts record time, bytes and tokens, and no money, so new prices also apply to the past.
"""
