"""The Prometheus metrics of events. No label may hold a user's key, or text that a caller chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

REGISTRY = CollectorRegistry()

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

OPERATIONS = Counter(
    "fleetspec_operations",
    "Events of the audit trail, such as wakes, sleeps and checkpoints.",
    ("tenant", "agent", "action", "outcome"),
    registry=REGISTRY,
)
OPERATION_SECONDS = Histogram(
    "fleetspec_operation_duration_seconds",
    "How long the operations that succeeded took.",
    ("tenant", "action"),
    buckets=_SECONDS,
    registry=REGISTRY,
)
REPLIES = Counter(
    "fleetspec_ingress_replies",
    "Requests that an agent answered, by the class of its status.",
    ("tenant", "agent", "status"),
    registry=REGISTRY,
)
REFUSALS = Counter(
    "fleetspec_ingress_refusals",
    "Requests that the ingress answered with an error of its own.",
    ("tenant", "error"),
    registry=REGISTRY,
)
REPLY_SECONDS = Histogram(
    "fleetspec_ingress_reply_duration_seconds",
    "From a request's arrival to the start of the agent's reply, with any wake.",
    ("tenant",),
    buckets=_SECONDS,
    registry=REGISTRY,
)
OPEN_REQUESTS = Gauge(
    "fleetspec_ingress_open_requests",
    "Requests held or being served, with streams and WebSockets.",
    ("tenant",),
    registry=REGISTRY,
)
HELD_REQUESTS = Gauge(
    "fleetspec_ingress_held_requests",
    "Requests that wait for their agent to wake.",
    ("tenant",),
    registry=REGISTRY,
)
CONNECTIONS = Gauge("fleetspec_ingress_connections", "Open connections.", registry=REGISTRY)
CERTIFICATE_EXPIRY = Gauge(
    "fleetspec_ingress_certificate_expiry_timestamp_seconds",
    "When the certificate in use expires; 0 without TLS.",
    registry=REGISTRY,
)
