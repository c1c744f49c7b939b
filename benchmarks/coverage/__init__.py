"""The coverage study: the coverage, width and power of each 95% interval, by simulation.

    python run.py coverage [--share S] [--only DESIGN] [--cells FILE]

A cell is one combination of a design's simulation settings, and has its own seed. True values come
from quadrature, or from a real table that serves as the population. The study inverts the entropy
itself, so no true value depends on imvpy.
"""
