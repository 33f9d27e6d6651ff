"""Turns a kernel, and the functions it calls, into one list of the engine's operations."""
