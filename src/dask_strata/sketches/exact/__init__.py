"""Exact quantiles and exact bin edges."""
