"""Intervals, p-values and Shapley values, from sums and scores."""
