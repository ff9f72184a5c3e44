"""Generating with a model that is loaded across a pipeline's stages."""
