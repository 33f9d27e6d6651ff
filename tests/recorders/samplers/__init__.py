"""Compares textures and sparse products with an H100."""
