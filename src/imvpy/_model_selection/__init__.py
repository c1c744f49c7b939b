"""Splits, the cross-validation loop, and its cache and parallel execution."""
