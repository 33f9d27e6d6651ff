"""Compares every form of the matrix instructions with an H100, bit for bit."""
