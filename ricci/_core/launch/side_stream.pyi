"""Offers only C functions, which the .pxd declares."""
