"""Benchmarks against imvpy 1.2.0 and other tools, and the studies behind the manual's figures."""
