"""Scores of text against references. No JAX, so that scoring starts at once."""
