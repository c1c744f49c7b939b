"""Validation of users' input, and its conversion to arrays and typed records."""
