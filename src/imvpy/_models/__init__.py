"""Estimators and formulas, as models that the fit loop can run."""
