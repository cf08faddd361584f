"""Summaries by group: the keys, the leaves, their merges and exact answers."""
