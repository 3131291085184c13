"""The types that processes share: the host's files, manifests and the control API.

`contract` uses msgspec, so that hosts need not load pydantic.
"""
