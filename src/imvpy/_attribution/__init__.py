"""Exact and sampled Shapley values, and their intervals."""
