"""Generating with a model that is split into stages."""
