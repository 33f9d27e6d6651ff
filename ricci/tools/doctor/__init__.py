"""`ricci doctor`: gathers report about this machine as data, and renders them apart."""

__all__: list[str] = []
