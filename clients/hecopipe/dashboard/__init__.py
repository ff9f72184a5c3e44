"""A live web page about a cluster."""

DEFAULT_PORT = 7480
