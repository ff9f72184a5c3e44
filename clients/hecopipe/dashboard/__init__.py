"""A live, read-only web page about a cluster."""
