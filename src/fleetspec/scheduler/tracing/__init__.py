"""OpenTelemetry traces of requests, through their wakes and their calls to services.

Spans are written as OTLP's JSON. The official exporter would put protobuf and a second HTTP client
on every host, for three kinds of span.
"""
