"""The data plane: unprivileged processes that take applications' requests to agents and the API."""
