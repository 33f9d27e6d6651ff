"""Plumbing that knows nothing of kernels: wording, settings, locks, files and native libraries."""
