"""A live web page about a cluster."""
