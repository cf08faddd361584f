"""Column types, the keys that order their values, and the blocks that kernels read."""
