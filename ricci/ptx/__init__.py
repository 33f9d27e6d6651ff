"""Reading PTX, cubins and fatbins, and writing PTX. Nothing here needs a driver."""

__all__: list[str] = []
