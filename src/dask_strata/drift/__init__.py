"""How a file differs from earlier ones, and whether it differs by more than it may."""
