"""Cluster profiles, connecting to one, and the session of a command."""
