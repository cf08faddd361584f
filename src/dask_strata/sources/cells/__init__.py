"""Single-cell data: a matrix of named features, with annotations beside it."""
