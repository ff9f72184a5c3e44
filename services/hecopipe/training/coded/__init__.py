"""A worker's computation under gradient coding: whole-model gradients, and their coded sums."""
