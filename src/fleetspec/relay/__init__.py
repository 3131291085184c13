"""What the scheduler and the ingress both need: their link, and the relaying of HTTP."""
