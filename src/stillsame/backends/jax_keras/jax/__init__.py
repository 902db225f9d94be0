"""JAX as the array library under Flax, Keras and plain functions."""
