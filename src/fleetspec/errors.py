"""Failures meant for the operator: printed without a traceback, with their exit status."""

CHANGES_PENDING = 3


class FleetspecError(Exception):
    """The message names the place, the cause and the next step."""

    exit_status = 1


class UsageError(FleetspecError):
    """A bad spec or a bad command line."""

    exit_status = 2


class HostLockedError(FleetspecError):
    """Another apply holds a host."""

    exit_status = 4
