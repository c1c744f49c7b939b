"""Formula parsing, and the encoding of terms as columns."""
