"""Bins and rank scales made from a summary, and their application to new values."""
