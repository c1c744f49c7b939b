"""Numerical kernels from probabilities to the IMV. They assume validated arrays."""
