"""Exchanges hosts with other tools' inventories, and with the hosts themselves."""
