"""Devices, streams and events, and what decides when work is ordered and resources are freed."""
