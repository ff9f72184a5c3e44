"""A model that is loaded across the stages, to generate with."""
