"""Writes the PTX for each kind of group."""
