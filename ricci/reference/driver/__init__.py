"""The reference device's table of driver entry points."""
