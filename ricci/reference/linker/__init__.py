"""Joins a kernel and the functions that it calls into one list of operations."""
