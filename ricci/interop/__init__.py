"""Code from other compilers."""

__all__: list[str] = []
