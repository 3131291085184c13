"""The Prometheus metrics of events. No label may hold a user's key, or text that a caller chose."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

REGISTRY = CollectorRegistry()

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_counter = partial(Counter, registry=REGISTRY)
_gauge = partial(Gauge, registry=REGISTRY)
_histogram = partial(Histogram, buckets=_SECONDS, registry=REGISTRY)

OPERATIONS = _counter(
    "fleetspec_operations",
    "Events of the audit trail, such as wakes, sleeps and checkpoints.",
    ("tenant", "agent", "action", "outcome"),
)
OPERATION_SECONDS = _histogram(
    "fleetspec_operation_duration_seconds",
    "How long the operations that succeeded took.",
    ("tenant", "action"),
)
RESTARTS = _counter(
    "fleetspec_agent_restarts",
    "Times that an agent's process or VM ended by itself.",
    ("tenant", "agent", "side"),
)
OUT_OF_MEMORY_KILLS = _counter(
    "fleetspec_agent_out_of_memory_kills",
    "Processes that a guest's kernel killed for lack of memory.",
    ("tenant", "agent", "side"),
)
REPLIES = _counter(
    "fleetspec_ingress_replies",
    "Requests that an agent answered, by the class of its status.",
    ("tenant", "agent", "status"),
)
REFUSALS = _counter(
    "fleetspec_ingress_refusals",
    "Requests that the ingress answered with an error of its own.",
    ("tenant", "error"),
)
REPLY_SECONDS = _histogram(
    "fleetspec_ingress_reply_duration_seconds",
    "From a request's arrival to the start of the agent's reply, with any wake.",
    ("tenant",),
)
OPEN_REQUESTS = _gauge(
    "fleetspec_ingress_open_requests",
    "Requests held or being served, with streams and WebSockets.",
    ("tenant",),
)
HELD_REQUESTS = _gauge(
    "fleetspec_ingress_held_requests", "Requests that wait for their agent to wake.", ("tenant",)
)
CONNECTIONS = _gauge("fleetspec_ingress_connections", "Open connections.")
CERTIFICATE_EXPIRY = _gauge(
    "fleetspec_ingress_certificate_expiry_timestamp_seconds",
    "When the certificate in use expires; 0 without TLS.",
)
