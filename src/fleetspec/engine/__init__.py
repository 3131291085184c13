"""The pyinfra connector, facts, operations and host scripts. No other package imports pyinfra."""
