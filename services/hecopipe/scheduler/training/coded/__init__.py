"""Gradient coding: training on workers that each hold the whole model."""
