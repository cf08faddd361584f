"""The supervision of a fit: its passes, worker ranks, checkpoints and deadline."""
