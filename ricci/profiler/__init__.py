"""Times kernels: `ricci.profile`, `ricci.benchmark` and the `ricci profile` command."""
