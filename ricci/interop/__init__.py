"""Kernels from other projects' compilers."""
