"""The public functions and evaluators."""
