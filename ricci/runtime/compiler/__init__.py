"""`ricci.compile`: CUDA C++ through NVRTC, with its headers, types and templates."""
