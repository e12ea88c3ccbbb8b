"""A small JAX network on handwritten digits."""
