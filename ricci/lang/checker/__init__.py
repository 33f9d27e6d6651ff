"""Checks each function once, for all sizes, and turns it into typed steps."""
