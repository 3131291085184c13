"""An adapter that lets E2B's SDKs drive instances. It runs in the ingress, above the API."""
