"""The API for applications and operators. It runs in the ingress, and asks hosts' schedulers."""
