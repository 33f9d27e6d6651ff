"""`ricci doctor`: gathers findings about this machine as data, and renders them apart."""

__all__: list[str] = []
