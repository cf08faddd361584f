"""The training loop of one worker rank, and what steers it."""
