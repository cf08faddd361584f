"""Graphs that read and write: feeds of partitions, the index of files, and results."""
