"""Lowers attention: chooses its kernel and its tiles, and finds which tiles its mask leaves empty."""
