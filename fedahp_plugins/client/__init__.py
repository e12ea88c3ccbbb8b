"""A client's round."""
