"""Drives a launch to its end, and serves the kernel's system calls."""
