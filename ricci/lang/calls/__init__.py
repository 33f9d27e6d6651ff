"""Calls from Python: matches values to a signature, and runs a back end."""
