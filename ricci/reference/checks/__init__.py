"""Explains the mistakes at which the engine stops."""
