"""Reliable messages and files between services, over UDP or gRPC. It never imports torch."""
