"""A stand-in for the CUDA runtime, on which `ricci exec` runs whole programs."""
