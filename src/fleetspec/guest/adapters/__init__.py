"""Framework adapters. Each imports its framework, so only an agent's own code imports one."""
