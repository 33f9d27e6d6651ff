"""Typed Python objects over the compiled core. Their public names are in `ricci`."""

__all__: list[str] = []
