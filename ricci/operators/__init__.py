"""`ricci.op`: a user's launches as an operator of PyTorch, JAX, CuPy and Ricci."""
