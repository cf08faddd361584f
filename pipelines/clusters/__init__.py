"""Cluster profiles, connecting to one, and the session of a command."""

DEFAULT_FILE = "cluster.yaml"
