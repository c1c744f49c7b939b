"""Model matrices: the encoding of terms as columns, and products with them."""
