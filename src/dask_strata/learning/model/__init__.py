"""A fitted model: its weights, its stored form, and scoring with it."""
