"""Scores of text against references. Plain Python, so that scoring starts at once."""
