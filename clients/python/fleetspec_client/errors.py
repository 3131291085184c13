"""The clients' own errors. A failure of the network raises one of httpx2's."""


class ApiError(Exception):
    """fleetspec refused a request, or it failed. `error` is a code, such as `unknown`."""

    def __init__(self, status: int, error: str, message: str) -> None:
        super().__init__(f"{status} {error}: {message}")
        self.status, self.error, self.message = status, error, message


class MissingHostsError(Exception):
    """A list has ended without the instances of these hosts."""

    def __init__(self, hosts: set[str]) -> None:
        super().__init__(f"the list lacks the instances of {', '.join(sorted(hosts))}")
        self.hosts = hosts
