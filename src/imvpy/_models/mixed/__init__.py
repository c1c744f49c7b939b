"""Logistic regression with random effects, fitted by the Laplace approximation."""
