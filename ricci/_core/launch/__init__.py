"""Code, and the ways of launching it."""
